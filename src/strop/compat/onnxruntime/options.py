"""The options of a session and of a run. Most only tune ONNX Runtime, and are kept without effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum

from strop.compat.errors import Failed
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as status
from strop.compat.onnxruntime.values import OrtValue
from strop.runtime.cancel import Cancel

_TERMINATED = "Exiting due to terminate flag being set to true."


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(slots=True, eq=False, kw_only=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def _entry(self, key: str, /) -> str:
        if key not in self._entries:
            raise Failed(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _files_in_memory: dict[str, bytes] = field(default_factory=dict)

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._entry

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    def has_providers(self) -> bool:
        return False

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        """Each policy finds only the CPU."""

    def register_custom_ops_library(self, path: str, /) -> None:
        """It is not loaded. A model that needs its operators is refused, unless `strop.register_op` has them."""

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue], /) -> None:
        if len(names) != len(values):
            raise Failed("Expecting names and ort_values lists to have equal length")
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes], lengths: Sequence[int], /
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise Failed("Expecting names, buffers and lengths to have equal length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files_in_memory[name] = bytes(buffer)[:length]


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    _terminate: bool = False
    _runs: set[Cancel] = field(default_factory=set)

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._entry

    @property
    def terminate(self) -> bool:
        """While it is set, the runs that have these options stop, and new ones fail."""
        return self._terminate

    @terminate.setter
    def terminate(self, terminate: bool) -> None:
        self._terminate = terminate
        if terminate:
            for run in self._runs.copy():
                run.request(_TERMINATED)

    @contextmanager
    def _running(self) -> Iterator[Cancel]:
        self._runs.add(run := Cancel())  # before the flag is read, so that no request falls between the two
        try:
            if self._terminate:
                raise status.Fail._of(_TERMINATED)
            yield run
        finally:
            self._runs.discard(run)

"""InferenceSession."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from strop.compat.errors import BadValue
from strop.compat.onnxruntime.binding import IOBinding
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as status
from strop.compat.onnxruntime.declared import ModelMetadata, NodeArg
from strop.compat.onnxruntime.memory import CPU_MEMORY, OrtMemoryInfo
from strop.compat.onnxruntime.model import Model
from strop.compat.onnxruntime.options import RunOptions, SessionOptions
from strop.compat.onnxruntime.process import CPU
from strop.compat.onnxruntime.values import OrtValue
from strop.errors import InputError, ModelError, StropError
from strop.files.writing import replacing

Providers = Sequence[str | tuple[str, dict[Any, Any]]]


class InferenceSession:
    """Programs read ONNX Runtime's private attributes, so it has those that describe the session."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        _require_type("sess_options", sess_options or SessionOptions(), SessionOptions)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._providers, self._provider_options = [CPU], {CPU: dict[str, str]()}
        self._fallback_providers, self._enable_fallback, self._profiling_start_time_ns = [CPU], False, 0
        self._sess_options_initial = sess_options
        self._sess_options = options = copy.deepcopy(sess_options) or SessionOptions()
        _warn_of_others(providers)
        if options.enable_profiling:
            warnings.warn("enable_profiling writes no profile on strop: use `strop profile`", stacklevel=2)
        self._strop_model = model = Model(source, options)
        if options.optimized_model_filepath:
            _save_copy(model, options)

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self._strop_model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._strop_model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copies(self._strop_model.declared.initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._strop_model.declared.metadata)

    _inputs_meta, _outputs_meta = property(get_inputs), property(get_outputs)
    _overridable_initializers, _model_meta = property(get_overridable_initializers), property(get_modelmeta)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._strop_model.inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._strop_model.outputs)

    def get_tuning_results(self) -> list[object]:
        """Only GPU providers have any."""
        return []

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Providers | None = None, provider_options: object = None) -> None:
        _warn_of_others(providers)

    def disable_fallback(self) -> None:
        """With one provider there is none."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the profile's file: there is none."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        model = self._strop_model
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names, got {output_names!r}")
        try:
            wanted = [*map(model.positions.__getitem__, output_names)] if output_names else model.every_position
        except KeyError as error:
            raise status.InvalidArgument._of(f"Invalid output name:{error.args[0]}") from None
        if run_options is None:
            results = model.run(input_feed, None)
        else:
            _require_type("run_options", run_options, RunOptions)
            with run_options._running() as cancel:
                results = model.run(input_feed, cancel)
        return [*map(results.__getitem__, wanted)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs the model, and calls back with the results, `user_data`, and an error's text or ""."""
        self._strop_model.require_inputs(input_feed)
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, failure = self.run(output_names, feed, run_options), ""
            except StropError as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values, run_options))]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise BadValue("IOBinding must be used with the session that created it.")
        iobinding._run(run_options)


def _require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def _copies(args: list[NodeArg]) -> list[NodeArg]:
    """Programs write their own sizes into the shapes that they get."""
    return [NodeArg(x.name, x.type, list(x.shape)) for x in args]


def _warn_of_others(providers: Providers | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        if (name := provider[0] if isinstance(provider, tuple | list) else provider) != CPU:
            message = f"Specified provider '{name}' is not in available provider names. strop has only '{CPU}'"
            warnings.warn(message, stacklevel=3)


def _save_copy(model: Model, options: SessionOptions) -> None:
    """Programs load the optimized model next time. strop's cache does that job, so the model as it is will do."""
    path = Path(options.optimized_model_filepath)
    if options._entries.get("session.save_model_format", path.suffix[1:]).upper() == "ORT":
        raise status.NotImplemented._of("optimized_model_filepath: strop does not write the ORT format")
    if model.declared.has_side_files:
        raise status.NotImplemented._of("optimized_model_filepath: strop does not copy a model with external data")
    try:
        with replacing(path) as file:
            file.write(model.file.data)
    except (InputError, ModelError) as error:
        raise status.Fail._of(error) from None
    finally:
        model.file.release()

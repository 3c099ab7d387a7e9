"""Inputs and outputs that are named ahead of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from strop.compat.errors import BadValue, Failed
from strop.compat.onnxruntime.declared import NodeArg
from strop.compat.onnxruntime.options import RunOptions
from strop.compat.onnxruntime.values import OrtValue, at_address, require_cpu, unwrapped
from strop.errors import StropError
from strop.ir.types import Array


class _Session(Protocol):
    """What a binding needs of its InferenceSession."""

    def get_inputs(self) -> list[NodeArg]: ...

    def get_overridable_initializers(self) -> list[NodeArg]: ...

    def run(self, names: Sequence[str], feed: Mapping[str, Any], options: RunOptions | None, /) -> list[Any]: ...


class IOBinding:
    """Bound arrays are read when the run starts. Results are copied into the outputs that have memory bound."""

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Array | None] = {}
        self._outputs: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if all(x.name != name for x in (*self._session.get_inputs(), *self._session.get_overridable_initializers())):
            raise Failed(f"Failed to find NodeArg with name: {name} among the model's inputs")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, at_address(element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._buffers[name] = self._outputs[name] = None
        elif element_type is None or shape is None:
            raise BadValue("an output with a `buffer_ptr` needs `element_type` and `shape`")
        else:
            self.bind_ortvalue_output(name, OrtValue(at_address(element_type, shape, buffer_ptr)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(output) for output in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [None if output is None else output.copy() for output in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._buffers:
            raise Failed("Error in execution: at least one output must be bound")
        try:
            results = self._session.run(list(self._buffers), self._inputs, run_options)
        except StropError as error:
            raise Failed(f"Error in execution: {error}") from None
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is None:
                self._outputs[name] = result
            elif isinstance(result, np.ndarray) and (result.dtype, result.shape) == (buffer.dtype, buffer.shape):
                buffer[...] = result
            else:
                raise Failed(
                    f"Error in execution: output {name!r} is {_shown(result)}, but is bound as {_shown(buffer)}"
                )


def _shown(value: object) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else "not a tensor"

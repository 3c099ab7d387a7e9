"""Interpreter and its signature runners."""

from __future__ import annotations

import enum
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strop.compat import declarations
from strop.compat.errors import BadValue
from strop.compat.litert.declared import Declared, Entry
from strop.compat.litert.subgraph import Subgraph
from strop.compat.litert.variables import Variables
from strop.errors import StropError, UnsupportedError
from strop.files.model_file import ModelFile
from strop.ir.types import I32, Array
from strop.session import Session


class OpResolverType(enum.Enum):
    """All run strop's kernels."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class _NoDelegate(UnsupportedError, OSError, ValueError):
    """LiteRT raises the first for a missing library and the second for a missing device. Programs then use the CPU."""


class Delegate:
    def __init__(self, library: str, options: object = None) -> None:
        raise _NoDelegate(f"Failed to load delegate from {library}: strop runs on the CPU, and loads no delegates")


def load_delegate(library: str, options: object = None) -> Delegate:
    return Delegate(library, options)


class Interpreter:
    def __init__(
        self,
        model_path: str | bytes | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        if not isinstance(experimental_op_resolver_type, OpResolverType):
            raise BadValue(f"Unrecognized passed in op resolver type: {experimental_op_resolver_type}")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise BadValue(f"num_threads must be an int of at least 1, got {num_threads!r}")
        if experimental_delegates:
            raise _NoDelegate("strop runs on the CPU, and takes no delegates")
        if bool(model_path) == bool(model_content):
            raise BadValue("give one of `model_path` and `model_content`")
        if model_path and "\0" in os.fsdecode(model_path):
            raise BadValue("`model_path` is no path: a model's bytes go in `model_content`")
        try:
            file = ModelFile.open(Path(os.fsdecode(model_path)) if model_path else bytes(model_content or b""))
            file.keep_open()  # as LiteRT does, so a program may delete the file before it allocates tensors
            self._declared: Declared = declarations.declared(file, "litert")
        except StropError as error:
            raise BadValue(f"Could not open {repr(str(model_path)) if model_path else 'the model'}: {error}") from None
        self._file = file
        self._subgraphs = _subgraphs(
            self._declared,
            lambda **options: Session(file, threads=num_threads or 1, **options),
            experimental_preserve_all_tensors,
        )
        self._main = self._subgraphs[None]

    def allocate_tensors(self) -> None:
        """The model is compiled here, or taken from the cache."""
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        if (shape := np.array(tensor_size, I32)).ndim != 1:
            raise BadValue(f"Shape should be 1D instead of {shape.ndim}.")
        self._main.resize(operator.index(input_index), tuple(shape.tolist()), strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.set(operator.index(tensor_index), value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._read(tensor_index, subgraph_index, writable=False).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's own memory, which is good until the next `invoke`."""
        return lambda: self._read(tensor_index, 0, writable=True)

    def _read(self, index: int, subgraph_index: int, *, writable: bool) -> Array:
        subgraph, index = self._subgraph(subgraph_index), self._checked(index, subgraph_index)
        tensors = self._declared.tensors[subgraph_index]
        if tensors[index].is_constant and not (subgraph and index in subgraph.entry.inputs.values()):
            from strop.compat.litert.parser import constant

            array = constant(self._file, subgraph_index, index)
            array.flags.writeable = False  # the compiled model would not see a change
            return array
        if subgraph is None:
            raise BadValue(f"subgraph {subgraph_index} has no signature, so only its constants can be read")
        return subgraph.get(index, writable=writable)

    def _checked(self, index: int, subgraph_index: int) -> int:
        index, count = operator.index(index), len(self._declared.tensors[subgraph_index])
        if not 0 <= index < count:
            raise BadValue(f"Invalid tensor index {index} exceeds max tensor index {count}")
        return index

    def _subgraph(self, index: int) -> Subgraph | None:
        if not 0 <= index < self.num_subgraphs():
            raise BadValue(f"subgraph_index is out of range: {index}, with {self.num_subgraphs()} subgraphs")
        for subgraph in self._subgraphs.values():
            if subgraph.entry.subgraph == index:
                return subgraph
        return None

    def reset_all_variables(self) -> None:
        self._main.reset()

    def num_subgraphs(self) -> int:
        return len(self._declared.tensors)

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._main.details(index) for index in self._main.entry.inputs.values()]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._main.details(index) for index in self._main.entry.outputs.values()]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        self._subgraph(subgraph_index)  # which checks the index
        return [self._get_tensor_details(i, subgraph_index) for i in range(len(self._declared.tensors[subgraph_index]))]

    # These three are private in LiteRT too, but programs call them.
    def _get_tensor_details(self, tensor_index: int, subgraph_index: int) -> dict[str, Any]:
        subgraph, index = self._subgraph(subgraph_index), self._checked(tensor_index, subgraph_index)
        tensor = self._declared.tensors[subgraph_index][index]
        return subgraph.details(index) if subgraph else tensor.details(index, tensor.shape)

    def _get_ops_details(self) -> list[dict[str, Any]]:
        tensors = self._main.tensors
        return [
            {
                "index": index,
                "op_name": name,
                "inputs": np.array(inputs, I32),
                "outputs": np.array(outputs, I32),
                "operand_types": [tensors[i].scalar_type for i in inputs if i >= 0],
                "result_types": [tensors[i].scalar_type for i in outputs],
            }
            for index, (name, inputs, outputs) in enumerate(self._declared.operators)
        ]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        """LiteRT sorts the names."""
        return {
            key: {"inputs": dict(sorted(entry.inputs.items())), "outputs": dict(sorted(entry.outputs.items()))}
            for key, entry in self._declared.entries.items()
            if key is not None
        }

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._get_full_signature_list().items()
        return {key: {side: list(names) for side, names in sides.items()} for key, sides in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        if signature_key is None:
            if len(keys := list(self._get_full_signature_list())) != 1:
                raise BadValue(f"signature_key may be None only if the model has one signature, and it has {keys}")
            signature_key = keys[0]
        return SignatureRunner(self, signature_key)


class InterpreterWithCustomOps(Interpreter):
    def __init__(self, custom_op_registerers: object = None, **kwargs: Any) -> None:
        """They are not called. A model that needs their operators is refused, unless `strop.register_op` has them."""
        super().__init__(**kwargs)


class SignatureRunner:
    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        signatures = interpreter._get_full_signature_list()
        if signature_key not in signatures:
            raise BadValue(f'Invalid signature_key provided: "{signature_key}". The model has {list(signatures)}')
        self._inputs, self._outputs = signatures[signature_key].values()
        self._subgraph = interpreter._subgraphs[signature_key]

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        if inputs.keys() != self._inputs.keys():
            raise BadValue(f"Invalid inputs {list(inputs)}: the signature takes {list(self._inputs)}")
        for name, value in inputs.items():
            self._subgraph.resize(self._inputs[name], tuple(np.shape(value)))
        self._subgraph.allocate()
        for name, value in inputs.items():
            self._subgraph.set(self._inputs[name], value)
        self._subgraph.invoke()
        return {name: self._subgraph.get(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}


def _subgraphs(declared: Declared, open_: Callable[..., Session], keep_all: bool) -> dict[str | None, Subgraph]:
    """A signature that only renames another entry's tensors shares them, as the default one does the interpreter's."""
    variables = Variables(declared.resources)
    made: dict[str | None, Subgraph] = {}
    for key, entry in declared.entries.items():
        same = next((other for other in made.values() if _covers(other.entry, entry)), None)
        made[key] = same or Subgraph(declared, key, open_, variables, keep_all)
    return made


def _covers(a: Entry, b: Entry) -> bool:
    same_inputs = a.subgraph == b.subgraph and {*a.inputs.values()} == {*b.inputs.values()}
    return same_inputs and {*a.outputs.values()} >= {*b.outputs.values()}

"""The tensors of one way into a model, as LiteRT keeps them: resized, allocated, set, computed and read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.compat.errors import BadValue, Failed
from strop.compat.litert.declared import Declared
from strop.compat.litert.variables import Variables
from strop.errors import StropError
from strop.ir.types import OBJECT, Array
from strop.session import Session
from strop.session.internal import run_in_order, runner_of, variables_of

_MOST_SESSIONS = 8
_encoded = np.frompyfunc(lambda x: x.encode(errors="surrogateescape") if isinstance(x, str) else bytes(x), 1, 1)
_decoded = np.frompyfunc(lambda x: x.decode(errors="surrogateescape"), 1, 1)


class Subgraph:
    def __init__(
        self, declared: Declared, key: str | None, open_: Callable[..., Session], variables: Variables, keep_all: bool
    ) -> None:
        self.entry = entry = declared.entries[key]
        self.tensors = declared.tensors[entry.subgraph]
        self._open = functools.lru_cache(_MOST_SESSIONS)(functools.partial(_opened, open_, key))
        self._variables = variables
        self._shapes = {index: self.tensors[index].shape for index in entry.inputs.values()}
        self._inner = dict(entry.inner) if keep_all else {}  # those that are computed along with the outputs
        self._session: Session | None = None  # while it is allocated
        self._results: list[int] = []
        self._values: dict[int, Array] = {}
        self._last_inputs: dict[int, Array] = {}  # nothing writes to these, so that the last run can be repeated

    def details(self, index: int) -> dict[str, Any]:
        shape = self._values[index].shape if index in self._values else self.tensors[index].shape
        return self.tensors[index].details(index, self._shapes.get(index, shape))

    def resize(self, index: int, shape: tuple[int, ...], strict: bool = False) -> None:
        if index not in self._shapes:
            raise Failed(f"tensor {index} is not an input, so it cannot be resized")
        if min(shape, default=0) < 0 or (strict and not self._allows(index, shape)):
            tensor = self.tensors[index]
            allowed = list(tensor.signature or tensor.shape)
            raise Failed(f"input {index}, of shape signature {allowed}, cannot be resized to {list(shape)}")
        if shape != self._shapes[index]:
            self._shapes[index], self._session = shape, None
            self._values.pop(index, None)

    def _allows(self, index: int, shape: Sequence[int]) -> bool:
        allowed = self.tensors[index].signature or self.tensors[index].shape
        return len(allowed) == len(shape) and all(a in (b, -1) for a, b in zip(allowed, shape, strict=True))

    def allocate(self) -> None:
        if self._session:
            return
        session = self._choose(self._inner)
        try:
            results = _result_shapes(session, [self._shapes[index] for index in self.entry.inputs.values()])
        except StropError as error:
            raise Failed(str(error)) from None
        shapes = {i: shape for i, shape in zip(self._results, results, strict=True) if shape is not None} | self._shapes
        kept = {index: value for index, value in self._values.items() if index in self._shapes}
        self._values = {index: self._zeros(index, shape) for index, shape in shapes.items()} | kept
        self._session, self._last_inputs = session, {}
        self.reset()

    def _choose(self, inner: dict[int, str]) -> Session:
        """One compilation serves all the shapes that the file allows. Any other shape has one of its own."""
        inputs = self.entry.inputs.items()
        shapes = tuple((name, self._shapes[i]) for name, i in inputs if not self._allows(i, self._shapes[i]))
        try:
            session = self._open(shapes, (*self.entry.outputs, *inner.values()) if inner else None)
        except StropError as error:
            raise Failed(str(error)) from error
        self._inner, self._results = inner, [*self.entry.outputs.values(), *inner]
        return session

    def _zeros(self, index: int, shape: tuple[int, ...]) -> Array:
        scalar_type = self.tensors[index].scalar_type
        return np.full(shape, b"", OBJECT) if scalar_type is np.bytes_ else np.zeros(shape, scalar_type)

    def reset(self) -> None:
        self._variables.reset(self.entry.subgraph)

    def invoke(self) -> None:
        if not self._session:
            raise Failed("Invoke called on model that is not ready. Run allocate_tensors() first")
        self._last_inputs = {index: self._values[index] for index in self._shapes}
        self._run(self._session)

    def _run(self, session: Session) -> None:
        self._variables.hand_to(session, self.entry.subgraph)
        inputs = [self._last_inputs[index] for index in self.entry.inputs.values()]
        try:
            results = run_in_order(session, [_each(_decoded, x) if x.dtype.hasobject else x for x in inputs], None)
        except StropError as error:
            raise Failed(str(error)) from None
        for index, result in zip(self._results, results, strict=True):
            if index not in self._shapes:
                self._values[index] = _each(_encoded, result) if result.dtype.hasobject else result

    def set(self, index: int, given: Any) -> None:
        if index not in self._shapes:
            raise BadValue(f"Cannot set tensor: {index} is not among the inputs, which are {list(self._shapes)}")
        value, tensor = np.asarray(given), self.tensors[index]
        is_text = tensor.scalar_type is np.bytes_
        if not (value.dtype.kind in "OSU" if is_text else np.can_cast(value.dtype, tensor.scalar_type, "equiv")):
            wanted = "STRING" if is_text else np.dtype(tensor.scalar_type).name.upper()
            raise BadValue(
                f"Cannot set tensor: Got value of type {value.dtype.name.upper()} but expected type {wanted}"
                f" for input {index}, name: {tensor.name}"
            )
        if value.shape != self._shapes[index]:
            raise BadValue(
                f"Cannot set tensor: Dimension mismatch. Got {list(value.shape)} but expected"
                f" {list(self._shapes[index])} for input {index}."
            )
        if index not in self._values:
            raise BadValue("Cannot set tensor: Tensor is unallocated. Try calling allocate_tensors() first")
        if self._values[index] is self._last_inputs.get(index):
            self._values[index] = np.empty_like(self._values[index])
        self._values[index][...] = _each(_encoded, value) if is_text else value

    def get(self, index: int, *, writable: bool = False) -> Array:
        if index not in self._values:
            self._compute_too(index)
        if writable and self._values[index] is self._last_inputs.get(index):
            self._values[index] = self._values[index].copy()
        return self._values[index]

    def _compute_too(self, index: int) -> None:
        """Programs read embeddings from inner tensors. The last run is repeated, and later ones keep the tensor."""
        name = self.tensors[index].name
        if not (self._session and self._last_inputs):
            raise BadValue("Tensor data is null. Run allocate_tensors() and invoke() first")
        if index not in self.entry.inner:
            raise BadValue(f"tensor {index} ({name!r}) cannot be read: it must be a result with a name of its own")
        if variables_of(self._session):
            raise BadValue(f"this model has state, so reading {name!r} needs experimental_preserve_all_tensors=True")
        self._session = self._choose({**self._inner, index: name})
        self._run(self._session)


def _opened(open_: Callable[..., Session], key: str | None, shapes: Any, outputs: tuple[str, ...] | None) -> Session:
    return open_(signature=key, shapes=dict(shapes), outputs=outputs)


def _each(function: np.ufunc, strings: Array) -> Array:
    return np.asarray(function(strings), OBJECT)


def _result_shapes(session: Session, inputs: list[tuple[int, ...]]) -> list[tuple[int, ...] | None]:
    """None where only a run can tell."""
    runner = runner_of(session)
    return runner.output_shapes(inputs) if runner else [None] * len(session.outputs)

"""Runs a model on whatever feeds ONNX Runtime would take, which are more than a Session takes."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strop.compat import declarations
from strop.compat.errors import BadValue
from strop.compat.onnxruntime import process
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as status
from strop.compat.onnxruntime.declared import Declared, NodeArg, Shape
from strop.compat.onnxruntime.opening import open_model
from strop.compat.onnxruntime.options import SessionOptions
from strop.compat.onnxruntime.values import tensor_type, unwrapped
from strop.errors import InputError, ModelError, StropError, UnsupportedError
from strop.ir.spec import Spec
from strop.ir.types import TensorType
from strop.runtime.cancel import Cancel
from strop.runtime.feeds import as_input, in_order
from strop.session import Session
from strop.session.internal import run_in_order

Shapes = tuple[tuple[str, tuple[int | str | None, ...]], ...]


class Model:
    def __init__(self, source: Path | bytes, options: SessionOptions) -> None:
        place = f"Load model from {source} failed: " if isinstance(source, Path) else "Failed to load the model: "
        if isinstance(source, Path) and not os.path.exists(source):  # noqa: PTH110, it never raises
            raise status.NoSuchFile._of(f"{place}File doesn't exist")
        try:
            self.file = open_model(source, options)
            self.declared: Declared = declarations.declared(self.file, "onnxruntime")
        except StropError as error:
            raise status._Unreadable._of(f"{place}{error}") from None
        threads = options.intra_op_num_threads if options.use_per_session_threads else process.global_threads
        self._open = functools.partial(Session, threads=threads if threads > 0 else None, seed=process.seed)
        self._sessions: dict[Shapes, Session] = {}
        self.inputs = [_with_sizes(x, self.declared, options) for x in self.declared.inputs]
        self._fixed = {x.name: x.shape for x, old in zip(self.inputs, self.declared.inputs, strict=True) if x != old}
        self._usual = self._session({})
        self._names = [x.name for x in self.inputs]
        found = {spec.name: spec for spec in self._usual.outputs}
        named_sizes = {size for x in self.inputs for size in x.shape}
        self.outputs = [_completed(x, found[x.name], named_sizes) for x in self.declared.outputs]
        self.positions = {name: position for position, name in enumerate(found)}
        self.every_position = [self.positions[x.name] for x in self.outputs]
        # A Session takes anything for a sequence or a lone string, so these cannot wait for it to refuse them.
        self._is_plain = not any(spec.dtype.hasobject for spec in self._usual.inputs)

    def _session(self, shapes: Mapping[str, Shape]) -> Session:
        key = tuple((name, tuple(shape)) for name, shape in {**self._fixed, **shapes}.items())
        if key not in self._sessions:
            try:
                self._sessions[key] = self._open(self.file, shapes=dict(key))
            except UnsupportedError as error:
                raise status._GraphUnsupported._of(error) from None
            except (ModelError, InputError) as error:
                raise status._GraphInvalid._of(error) from None
        return self._sessions[key]

    def run(self, feed: Mapping[str, Any], cancel: Cancel | None) -> list[Any]:
        """Every output, at its place in `positions`."""
        try:
            if self._is_plain:
                try:
                    return run_in_order(self._usual, in_order(feed, self._names), cancel)
                except InputError:
                    pass  # a run that fails changes nothing, and the long way names the cause as ONNX Runtime does
            session, inputs = self._fitted(feed)
            return run_in_order(session, inputs, cancel)
        except (status._Status, BadValue):
            raise
        except InputError as error:
            raise status._NodeFailed._of(error) from None
        except StropError as error:
            raise status.Fail._of(error) from None

    def require_inputs(self, feed: Mapping[str, Any]) -> None:
        if not hasattr(feed, "keys"):
            raise TypeError(f"input_feed must be a dict from names to arrays, got {type(feed).__name__}")
        if missing := [x.name for x in self.inputs if x.name not in feed and not x.type.startswith("optional")]:
            raise BadValue(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def _fitted(self, feed: Mapping[str, Any]) -> tuple[Session, list[Any]]:
        """A session that takes this feed, and its inputs."""
        self.require_inputs(feed)
        known = {x.name: x for x in (*self.inputs, *self.declared.initializers)}
        values = {name: unwrapped(value) for name, value in feed.items() if value is not None}  # None means not given
        if unknown := [name for name in values if name not in known]:
            raise status.InvalidArgument._of(f"Invalid input name: {unknown[0]}")
        for spec in self._usual.inputs:
            if spec.name not in values and known[spec.name].type.startswith("tensor"):
                values[spec.name] = self._placeholder(known[spec.name], spec, values)
        tensors = [x for x in known.values() if x.name in values and x.type.startswith("tensor")]
        session = self._session(self._loosened({x.name: (x, _checked_shape(x, values[x.name])) for x in tensors}))
        for spec in session.inputs:
            if known[spec.name] in tensors:
                values[spec.name] = _as_array(spec, values[spec.name])
        return session, [values.get(spec.name) for spec in session.inputs]

    def _placeholder(self, x: NodeArg, spec: Spec, values: Mapping[str, Any]) -> Any:
        """Zeros for an input that no node reads, in the sizes that other inputs give to its names. Otherwise None."""
        if x.name not in self.declared.unused:
            return None
        sizes: dict[int | str | None, int] = {}
        for other in self.inputs:
            sizes.update(zip(other.shape, getattr(values.get(other.name), "shape", ()), strict=False))
        shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in x.shape]
        return np.full(shape, "" if spec.dtype.hasobject else 0, spec.dtype)

    def _loosened(self, given: Mapping[str, tuple[NodeArg, tuple[int, ...]]]) -> dict[str, Shape]:
        """The shapes to open the model with, where these tensors do not suit the usual session.

        ONNX Runtime lets sizes of one name differ, takes any rank for a scalar, and lets a feed replace an initializer.
        """
        sizes: dict[str, set[int]] = {}
        for x, actual in given.values():
            for name, size in zip(x.shape, actual, strict=False):
                if isinstance(name, str):
                    sizes.setdefault(name, set()).add(size)
        unequal = {name for name, found in sizes.items() if len(found) > 1}
        return {
            x.name: [None if size in unequal else size for size in x.shape] or [None] * len(actual)
            for x, actual in given.values()
            if x.name not in self._names or len(x.shape) != len(actual) or not unequal.isdisjoint(x.shape)
        }


def _with_sizes(x: NodeArg, declared: Declared, options: SessionOptions) -> NodeArg:
    """With the options' overrides of free dimensions."""
    shape = list(x.shape)
    for axis, size in enumerate(x.shape):
        if not isinstance(size, int):
            denoted = options._sizes_by_denotation.get(declared.denotations.get((x.name, axis), ""), size)
            shape[axis] = options._sizes_by_name.get(size or "", denoted)
    return replace(x, shape=shape)


def _completed(x: NodeArg, found: Spec, named_sizes: set[int | str | None]) -> NodeArg:
    """An output as it is declared, with what shape inference adds."""
    inferred: Shape = [size if isinstance(size, int) or size in named_sizes else None for size in found.shape or ()]
    shape = x.shape or inferred
    if len(shape) == len(inferred):
        shape = [_merged(*sizes) for sizes in zip(shape, inferred, strict=True)]
    return NodeArg(x.name, x.type or tensor_type(found.dtype), shape)


def _merged(declared: int | str | None, inferred: int | str | None) -> int | str | None:
    return inferred if declared is None or isinstance(inferred, int) else declared


def _checked_shape(x: NodeArg, value: Any) -> tuple[int, ...]:
    if value is None:
        raise status._NodeFailed._of(f"input {x.name!r} is None, but is not optional")
    try:
        actual = tuple(np.shape(value))
    except ValueError as error:
        raise status.InvalidArgument._of(f"input {x.name!r} is not an array: {error}") from None
    if x.shape and len(actual) != len(x.shape):
        raise status.InvalidArgument._of(
            f"Invalid rank for input: {x.name} Got: {len(actual)} Expected: {len(x.shape)}"
        )
    for axis, (wanted, size) in enumerate(zip(x.shape, actual, strict=False)):
        if isinstance(wanted, int) and size != wanted:
            raise status.InvalidArgument._of(
                f"Got invalid dimensions for input: {x.name} index: {axis} Got: {size} Expected: {wanted}"
            )
    return actual


def _as_array(spec: Spec, value: Any) -> Any:
    """A list takes the input's type, whatever that loses."""
    try:
        if isinstance(value, list):
            return np.array(value, spec.dtype)
        return as_input(spec.name, TensorType(spec.dtype, (0,)), value)
    except (InputError, TypeError, ValueError, OverflowError) as error:
        raise status.InvalidArgument._of(
            f"Unexpected input data type for {spec.name}, expected: ({tensor_type(spec.dtype)}): {error}"
        ) from None

"""Operators that a user defines in Python, for any format's custom nodes."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.ir.graph import Value
from strop.ir.types import Array, TensorType
from strop.ops.foreign import PYTHON_FUNCTIONS

# A program that calls a function with this prefix is not cached: the next process may register another shape rule.
USER_PREFIX = "user:"

_SHAPE_RULES: dict[str, Callable[..., Any]] = {}


def register_op(name: str, shape_rule: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Defines the custom operator `name` for the models that are opened afterwards.

    Both functions take the node's inputs in order (None for one that is left out), and its attributes as keywords.
    `function` gets NumPy arrays, and returns an array or a tuple of them. `shape_rule` gets objects with a `dtype`
    and a `shape`, and returns one of those or a `(dtype, shape)` pair, or a list of them for several results. A size
    may be computed from the inputs' sizes, or be None if it depends on the data.
    """

    def run(*arrays: Array, absent: Sequence[int], attributes: str) -> Any:
        inputs: list[Array | None] = list(arrays)
        for position in absent:
            inputs.insert(position, None)
        return function(*inputs, **json.loads(attributes, object_hook=_from_json))

    _SHAPE_RULES[name] = shape_rule
    PYTHON_FUNCTIONS[USER_PREFIX + name] = run


def is_registered(name: str) -> bool:
    return name in _SHAPE_RULES


def call(b: GraphBuilder, name: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> Sequence[Value]:
    """Adds a registered operator. Attributes are JSON's types, bytes or arrays; quantized inputs arrive as floats."""
    inputs = [b.dequantize(x) if x is not None and x.quantization else x for x in inputs]
    text = json.dumps(attributes, default=_to_json)
    results = _SHAPE_RULES[name](*(x and x.type for x in inputs), **json.loads(text, object_hook=_from_json))
    several = isinstance(results, list | tuple) and all(isinstance(x, TensorType | list | tuple) for x in results)
    try:
        pairs = [(x.dtype, x.shape) if isinstance(x, TensorType) else x for x in (results if several else [results])]
        types = [
            (np.dtype(dtype), [int(n) if isinstance(n, np.integer) else n for n in shape]) for dtype, shape in pairs
        ]
    except (TypeError, ValueError):
        raise ModelError(f"the shape rule of {name!r} must return (dtype, shape) pairs, got {results!r}") from None
    absent = [position for position, x in enumerate(inputs) if x is None]
    present = [x for x in inputs if x is not None]
    return b.callback(USER_PREFIX + name, present, types, {"absent": absent, "attributes": text})


def _to_json(item: object) -> Any:
    if isinstance(item, bytes | bytearray | memoryview):
        return {"$bytes": item.hex()}
    if isinstance(item, np.ndarray):
        return {"$array": item.ravel().tolist(), "dtype": item.dtype.name, "shape": item.shape}
    if isinstance(item, np.generic):
        return item.item()
    raise ModelError(f"a custom operator cannot take an attribute of type {type(item).__name__}")


def _from_json(item: dict[str, Any]) -> Any:
    if "$array" in item:
        return np.array(item["$array"], item["dtype"]).reshape(item["shape"])
    return bytes.fromhex(item["$bytes"]) if "$bytes" in item else item

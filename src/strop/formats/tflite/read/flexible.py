"""A custom operator's options, where they are a FlexBuffer."""

import struct
from typing import Any

from flatbuffers import flexbuffers

from strop.files import limits

# The decoder has no error of its own.
_DAMAGED = (struct.error, TypeError, ValueError, LookupError, ArithmeticError, AssertionError)
_SHARING = 16  # equal keys and strings may be stored once


def as_map(raw: bytes) -> dict[str, Any] | None:
    """None for other bytes, among them those whose parts refer to each other so as to unfold without end."""
    room = _SHARING * len(raw)

    def decoded(item: Any, depth: int) -> Any:
        nonlocal room
        room -= _SHARING
        if room < 0 or depth > limits.NESTING.value:
            raise ValueError
        if item.IsMap:
            keys, values = item.AsMap.Keys, item.AsMap.Values
            return {decoded(keys[i], depth): decoded(values[i], depth + 1) for i in range(len(values))}
        if item.IsVector:
            return [decoded(item.AsVector[i], depth + 1) for i in range(len(item.AsVector))]
        value = item.Value
        room -= len(value) if hasattr(value, "__len__") else 0
        return value

    try:
        root = flexbuffers.GetRoot(raw)
        return dict(decoded(root, 0)) if root.IsMap else None
    except _DAMAGED:
        return None

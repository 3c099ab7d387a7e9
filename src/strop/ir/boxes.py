"""How sequences and optionals are held: each is a Python object in an array of no axes."""

from typing import Any

import numpy as np

from strop.ir.types import OBJECT, Array


class Prefix:
    """A sequence, as the first `length` items of a list that longer ones share. So appending copies nothing."""

    def __init__(self, items: list[Array], length: int) -> None:
        self.items, self.length = items, length

    def appended(self, item: Array) -> "Prefix":
        items = self.items if len(self.items) == self.length else self.items[: self.length]
        items.append(item)
        return Prefix(items, self.length + 1)


def boxed(item: object) -> Array:
    """A sequence or an optional travels through a graph as a scalar object."""
    box = np.empty((), OBJECT)
    box[()] = item
    return box


def unboxed(array: Array) -> Any:
    """The list or None that a sequence or an empty optional is. A tensor, of strings too, stays an array."""
    if array.dtype != OBJECT or array.shape or isinstance(item := array[()], str | bytes):
        return array
    return item.items[: item.length] if isinstance(item, Prefix) else item

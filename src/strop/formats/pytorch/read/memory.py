"""Views, and changes in place. PyTorch's tensors share memory, whereas strop's values never change.

A view remembers how it was taken from its parent. A write is put back into each parent in turn, and the other views
of that memory are taken anew when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from strop.formats.pytorch.read.program import Declared


@dataclass(frozen=True)
class View:
    parent: Tensor
    take: Callable[[Any], Any]  # from the parent's value
    put: Callable[[Any, Any], Any]  # the parent's new value, from its old one and the view's new one


class Tensor:
    def __init__(self, value: Any, declared: Declared, view: View | None = None) -> None:
        self.declared, self._value, self._view = declared, value, view
        self.root: Tensor = view.parent.root if view else self
        self.version: int = self.root.version if view else 0  # of the root's memory, when `_value` was taken

    def read(self) -> Any:
        if self._view and self.version != self.root.version:
            self._value, self.version = self._view.take(self._view.parent.read()), self.root.version
        return self._value

    def write(self, value: Any) -> None:
        if self._view:
            self._view.parent.write(self._view.put(self._view.parent.read(), value))
        else:
            self.root.version += 1
        self._value, self.version = value, self.root.version

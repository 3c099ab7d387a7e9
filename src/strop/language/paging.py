"""The cache of strop's own decoder. All the sequences share its variables, and each has some of their pages."""

import collections
import weakref

import numpy as np

from strop.ir.pages import pages_for
from strop.ir.types import I32, Array
from strop.runtime.variables import Variables
from strop.session.opening import Backend


class SharedPages:
    def __init__(self, backend: Backend, piece: int) -> None:
        self._state = backend.state
        self.piece = self.together = piece
        self._dropped: collections.deque[list[int]] = collections.deque()  # filled without a lock, by finalizers
        self._clear()

    def _clear(self) -> None:
        self.variables, self._page_count = Variables(self._state, {}, None), 0
        self._free: list[int] = []  # the last is used first

    def start(self, owner: object) -> list[int]:
        pages: list[int] = []
        weakref.finalize(owner, self._dropped.append, pages)
        return pages

    def cut(self, cache: list[int], held: int, count: int) -> int:
        kept = pages_for(count)
        freed = cache[kept:]
        del cache[kept:]
        self._free += reversed(freed)
        return count

    def prepare(
        self, caches: list[list[int]], starts: list[int], tokens: list[list[int]]
    ) -> tuple[list[Array], Variables]:
        for own, start in zip(caches, starts, strict=True):
            while len(own) < pages_for(start + len(tokens[0])):
                own.append(self._free_page())
        pages = np.zeros((len(caches), max(map(len, caches))), I32)
        for row, own in zip(pages, caches, strict=True):
            row[: len(own)] = own
        return [np.array(tokens, I32), np.array(starts, I32), pages], self.variables

    def _free_page(self) -> int:
        """The cache grows if it must."""
        while self._dropped:
            self._free += reversed(self._dropped.pop())
            if len(self._free) == self._page_count:
                self._clear()  # which gives back the memory of a long conversation
        if self._free:
            return self._free.pop()
        for variable in self.variables.each:
            variable.lengthen(self._page_count + 1)
        self._page_count += 1
        return self._page_count - 1

"""The caches of an exported decoder that cannot be batched. Each sequence has variables of its own."""

from __future__ import annotations

import numpy as np

from strop.ir.pages import pages_for
from strop.ir.types import I32, U8, Array
from strop.runtime.variables import Variables
from strop.session.opening import Backend

# The keys of the graph's metadata, which lasts in the cache of compiled code.
ONE_AT_A_TIME = "one token at a time"
SEVERAL_IN_DOUBT = "several tokens in doubt"  # it was exported for one at a time, and may be right for more
SHARED = "shared pages"  # it has the inputs and the cache of strop's own decoder, and needs none of these
LONGEST = "longest"  # the most tokens for which the keys in the cache hold
APPENDS = "appends"  # every variable has a row for each token, which never changes

PAGED = "pages of "  # starts the name of a variable whose rows are pages, which the caller gives it


class OwnCaches:
    together = 1

    def __init__(self, backend: Backend, piece: int) -> None:
        self._state, self._appends = backend.state, APPENDS in backend.metadata
        self.piece = 1 if ONE_AT_A_TIME in backend.metadata else piece

    def start(self, owner: object) -> Variables:
        return Variables(self._state, {}, None)

    def cut(self, cache: Variables, held: int, count: int) -> int:
        if count == held:
            return held
        for state, variable in zip(self._state, cache.each, strict=True):
            if self._appends:
                variable.lengthen(pages_for(count) if state.name.startswith(PAGED) else count)
            elif state.initial is not None:
                variable.assign(state.initial)
        return count if self._appends else 0

    def prepare(
        self, caches: list[Variables], starts: list[int], tokens: list[list[int]]
    ) -> tuple[list[Array], Variables]:
        (cache,), (start,) = caches, starts
        for state, variable in zip(self._state, cache.each, strict=True):
            if state.name.startswith(PAGED):
                variable.lengthen(pages_for(start + len(tokens[0])))
        return [np.array(tokens, I32), np.empty((start, 0), U8)], cache

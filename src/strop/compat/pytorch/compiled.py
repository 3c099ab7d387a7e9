"""One ATen graph as a function on PyTorch's tensors.

Weights arrive as arguments, and may change between any two calls. A program that takes them as inputs is always right.
One that has them folded and packed is much faster, and runs only if their fingerprint is the one that it was made from.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from strop.compat.pytorch.boundary import Executable, Traced
from strop.compat.pytorch.fingerprints import Fingerprinter
from strop.compat.pytorch.views import split_off_views


@dataclass
class _WeightSet:
    """The weights of one module, as they were last seen. Dynamo shares a graph among all the modules of a class."""

    fingerprint: tuple[bytes, bytes]
    storages: list[weakref.ref[Any]]  # the set is forgotten when one of them is freed
    patience: float  # the seconds to run unfolded, with no change, before folding is worth its time
    folded: Executable | None = None
    waited: float = 0.0


class CompiledGraph:
    """`weights` are the positions of the arguments that seldom change. `settings` are for its sessions."""

    def __init__(self, module: Any, weights: Sequence[int], settings: Mapping[str, Any]) -> None:
        self._boxed_call = True  # so AOTAutograd passes the arguments as one list
        computed, self._finish = split_off_views(module)
        self._traced, self._settings = Traced(module, computed), settings
        self._weights = self._traced.foldable(weights)
        self._sets: dict[tuple[int, ...], _WeightSet] = {}  # by the weights' addresses
        self._fingerprinter: Fingerprinter | None = None
        self._folding_time = 0.0

    def __call__(self, arguments: list[Any]) -> Any:
        outputs = self._finish(*arguments, *(self._run(arguments) if self._traced.examples else ()))
        arguments.clear()  # so that what was saved for the backward pass can be freed
        return outputs

    @cached_property
    def _unfolded(self) -> Executable:
        return Executable(self._traced, {}, self._settings)

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        weights = [arguments[position] for position in self._weights]
        if not weights or not all(x.is_cpu for x in weights):
            return self._unfolded(arguments)
        known = self._known(weights)
        if known.folded is None and known.waited >= known.patience:
            known.folded = self._folded(weights)
        if folded := known.folded:
            return folded(arguments)
        unfolded, start = self._unfolded, time.perf_counter()
        results = unfolded(arguments)
        known.waited += time.perf_counter() - start
        return results

    def _known(self, weights: Sequence[Any]) -> _WeightSet:
        """The record of these weights. It has a folded program only if that was made from these very bytes."""
        if self._fingerprinter is None:
            self._fingerprinter = Fingerprinter([x.nbytes for x in weights], self._settings)
        addresses = tuple(x.data_ptr() for x in weights)
        fingerprint = self._fingerprinter(addresses)
        if (known := self._sets.get(addresses)) is None:
            forget = partial(_forget, weakref.ref(self), addresses)
            storages = [weakref.ref(x.untyped_storage(), forget) for x in weights]
            known = self._sets[addresses] = _WeightSet(fingerprint, storages, self._folding_time)
        elif known.fingerprint != fingerprint:
            patience = max(2 * known.patience if known.folded else known.patience, self._folding_time)
            known = self._sets[addresses] = _WeightSet(fingerprint, known.storages, patience)
        return known

    def _folded(self, weights: Sequence[Any]) -> Executable:
        # Each version of the weights would be another entry in the cache, so only the first goes there.
        settings = {**self._settings, "cache": False} if self._folding_time else self._settings
        start = time.perf_counter()
        folded = Executable(self._traced, dict(zip(self._weights, weights, strict=True)), settings)
        self._folding_time = time.perf_counter() - start
        return folded


def _forget(graph: weakref.ref[CompiledGraph], addresses: tuple[int, ...], storage: object) -> None:
    if alive := graph():
        alive._sets.pop(addresses, None)

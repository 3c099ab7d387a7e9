"""Runs a model whose structure depends on its inputs, by compiling each case that occurs: see builder/cases.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from strop.builder.cases import NeedsInputs
from strop.errors import InputError, ModelError, OtherCase
from strop.files.model_file import ModelFile
from strop.ir.case import Case
from strop.ir.spec import Spec
from strop.ir.types import Array, TensorType
from strop.runtime.feeds import as_input
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.session.opening import Backend, Config

Answers: TypeAlias = tuple[int, ...]
Ranks: TypeAlias = tuple[int, ...]  # of the inputs that declare none

_MOST_CASES = 32
_GUESSES = (1, 0, 2, 3, 4)  # a wrong guess is put right by a run, but the model must first be readable with it


def _as_array(spec: Spec, given: Any) -> Array:
    """Of the shape, only the rank matters here."""
    return as_input(spec.name, TensorType(spec.dtype, (0,) * len(spec.shape or ()), spec.quantization), given)


class Specialiser:
    def __init__(self, config: Config, need: NeedsInputs) -> None:
        self._config, self.inputs, self.outputs = config, need.inputs, need.outputs
        self.metadata, self.overridable = need.metadata, need.overridable
        self._unranked = [x.name for x in self.inputs if x.shape is None and x.name not in config.options.shapes]
        self._cases: list[tuple[Ranks, Backend]] = []  # the one that ran last comes last
        self._mutex = ForkSafeLock()
        self._keep_files()

    @property
    def devices(self) -> tuple[str, ...]:
        """Those of the case that ran last, or else the one that was asked for."""
        return self._cases[-1][1].devices if self._cases else (self._config.placement.device.partition(":")[0],)

    def _keep_files(self) -> None:
        """Later cases must come from the same model, whatever happens to its files."""
        if isinstance(self._config.source, ModelFile):
            self._config.source.keep_data()

    def run(self, given: Sequence[Any], attempt: Callable[[Backend], list[Array]]) -> list[Array]:
        """Attempts the case that ran last. Each attempt that fails tells the true answer to one more question."""
        feeds = {spec.name: _as_array(spec, x) for spec, x in zip(self.inputs, given, strict=True)}
        known: Answers = ()
        tried = set()
        while True:
            tried.add(known)
            yield_while_held(self._mutex.lock)
            with self._mutex.lock:
                backend = self._case(known, feeds)
            try:
                return attempt(backend)
            except OtherCase as other:
                known = (*backend.answers[: other.question], other.answer)
                if known in tried:
                    raise InputError(str(other)) from None

    def _case(self, known: Answers, feeds: dict[str, Array]) -> Backend:
        ranks = tuple(feeds[name].ndim for name in self._unranked)
        for i, (its_ranks, backend) in reversed(list(enumerate(self._cases))):
            if its_ranks == ranks and backend.answers[: len(known)] == known:
                del self._cases[i]
                break
        else:
            backend = self._opened(known, feeds)
        self._cases = [*self._cases[1 - _MOST_CASES :], (ranks, backend)]
        return backend

    def _opened(self, known: Answers, feeds: dict[str, Array]) -> Backend:
        options = self._config.options
        shapes = {**options.shapes, **{name: [None] * feeds[name].ndim for name in self._unranked}}
        errors = []
        for guess in _GUESSES:
            case = Case(known, feeds, guess)
            try:
                backend, _ = replace(self._config, options=replace(options, shapes=shapes, case=case)).open()
            except ModelError as error:  # with these inputs
                errors.append(error)
                if not case.has_guessed:
                    break
            else:
                self._keep_files()
                return backend
        raise InputError(str(errors[0]))

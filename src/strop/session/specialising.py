"""Runs a model whose structure depends on its inputs (on axes, say), by building it anew for each case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strop.builder.core import NeedsInputs
from strop.errors import InputError, ModelError
from strop.files.model_file import ModelFile
from strop.ir.spec import Spec
from strop.ir.types import Array, TensorType
from strop.runtime.feeds import as_input
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.session.opening import Backend, Config

_MOST_CASES = 32


def _as_array(spec: Spec, given: Any) -> Array:
    """Of the shape, only the rank matters here."""
    return as_input(spec.name, TensorType(spec.dtype, (0,) * len(spec.shape or ()), spec.quantization), given)


class Specialiser:
    def __init__(self, config: Config, need: NeedsInputs) -> None:
        self._config, self.inputs, self.outputs, self.metadata = config, need.inputs, need.outputs, need.metadata
        self._values, self._shapes = set(need.values), set(need.shapes)
        self._cases: dict[object, Backend] = {}
        self._mutex = ForkSafeLock()
        self._keep_files()

    def _keep_files(self) -> None:
        """Later cases must come from the same model, whatever happens to its files."""
        if isinstance(self._config.source, ModelFile):
            self._config.source.keep_data()

    def case(self, given: Sequence[Any]) -> Backend:
        feeds = {spec.name: _as_array(spec, x) for spec, x in zip(self.inputs, given, strict=True)}
        yield_while_held(self._mutex.lock)
        with self._mutex.lock:
            return self._case(feeds)

    def _case(self, feeds: dict[str, Array]) -> Backend:
        while True:
            values = {name: feeds[name].copy() for name in sorted(self._values)}
            shapes = {name: feeds[name].shape for name in sorted(self._shapes)}
            key = (*((name, x.shape, str(x.tolist())) for name, x in values.items()), *shapes.items())
            if key in self._cases:
                return self._cases[key]
            options = replace(self._config.options, values=values, shapes={**self._config.options.shapes, **shapes})
            try:
                backend, _ = replace(self._config, options=options).open()
            except NeedsInputs as need:
                if need.values <= self._values and need.shapes <= self._shapes:
                    raise
                self._values |= need.values
                self._shapes |= need.shapes
                continue
            except ModelError as error:  # with these inputs
                raise InputError(str(error)) from None
            self._keep_files()
            if len(self._cases) == _MOST_CASES:
                del self._cases[next(iter(self._cases))]
            self._cases[key] = backend

"""Takes feeds that ONNX Runtime takes although they do not suit the model's declared inputs.

Exporters give one name to sizes that are unrelated, and a feed may replace an initializer that is listed as an input.
The usual program relies on the names and folds the initializers, so such feeds get another, which is compiled once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.ir.spec import Spec
from strop.ir.types import Array
from strop.runtime.threads import ForkSafeLock, yield_while_held
from strop.session.choosing import open_model
from strop.session.opening import Backend, Config

if TYPE_CHECKING:
    from strop.session.specialising import Specialiser

_MOST_KEPT = 32


class Loosener:
    def __init__(self, config: Config, inputs: Sequence[Spec]) -> None:
        """`inputs` include the initializers that a feed may replace."""
        self._config = config
        self._shapes = {x.name: x.shape for x in inputs if x.name not in config.options.shapes}
        self._opened: dict[object, Backend | Specialiser] = {}
        self._mutex = ForkSafeLock()

    def run(
        self, feeds: Mapping[str, Any], attempt: Callable[[Backend | Specialiser, list[Any]], list[Array]]
    ) -> list[Array]:
        shapes = self._with_names_split(feeds)
        key = tuple(shapes.items())
        yield_while_held(self._mutex.lock)
        with self._mutex.lock:
            if (backend := self._opened.get(key)) is None:
                options = replace(self._config.options, shapes={**self._config.options.shapes, **shapes})
                backend, _ = open_model(replace(self._config, options=options))
                self._opened = dict([*self._opened.items(), (key, backend)][-_MOST_KEPT:])
        results = attempt(backend, [feeds[x.name] for x in backend.inputs])
        # Sizes that have differed once keep their own names, so that they need no other program when they agree.
        self._shapes |= {name: shape for name, shape in shapes.items() if self._shapes[name] is not None}
        return results

    def _with_names_split(self, feeds: Mapping[str, Any]) -> dict[str, tuple[int | str, ...]]:
        names: dict[tuple[str, int], str] = {}
        shapes = {}
        for name, declared in self._shapes.items():
            if name in feeds:
                actual = np.shape(feeds[name])
                shape = list(["?"] * len(actual) if declared is None else declared)
                for axis, (dim, size) in enumerate(zip(shape, actual, strict=False)):
                    if isinstance(dim, str) and dim != "?":
                        is_taken = any(dim == other for other, _ in names)
                        shape[axis] = names.setdefault((dim, size), f"{name}.{axis}" if is_taken else dim)
                shapes[name] = tuple(shape)
        return shapes

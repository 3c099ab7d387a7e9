"""The options that decide what graph a model becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from strop.errors import InputError
from strop.files.model_file import ModelFile
from strop.ir.case import Case
from strop.ir.shapes import bind_shapes
from strop.session.sources import GraphSource

if TYPE_CHECKING:
    from strop.ir.graph import Graph

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


@dataclass(frozen=True)
class Options:
    shapes: Shapes = field(default_factory=dict)
    outputs: tuple[str, ...] | None = None
    signature: str | None = None
    case: Case | None = None

    @staticmethod
    def of(shapes: Shapes | None, outputs: Sequence[str] | None, signature: str | None) -> Options:
        """Equal options in one form, so that they meet in the cache."""
        names = None if outputs is None else tuple(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
        return Options({name: _listed(shape) for name, shape in dict(shapes or {}).items()}, names, signature)

    @property
    def key(self) -> object:
        answers = self.case.answers if self.case else None
        return sorted(map(repr, self.shapes.items())), answers, self.outputs, self.signature

    def graph(self, source: ModelFile | GraphSource) -> Graph:
        from strop.ir.structure import without_dead_code

        if isinstance(source, ModelFile):
            from strop.formats import read

            graph = read(source, shapes=self.shapes, case=self.case, signature=self.signature)
        else:
            graph = _with_shapes(source.graph, self.shapes)
        return without_dead_code(graph if self.outputs is None else _with_outputs(graph, self.outputs))


def _listed(shape: Any) -> Any:
    """What is no shape is refused later."""
    if isinstance(shape, str) or not np.iterable(shape):
        return shape
    return [int(size) if isinstance(size, np.integer) else size for size in shape]


def _with_outputs(graph: Graph, names: tuple[str, ...]) -> Graph:
    import difflib

    for name in names:
        if name not in graph.named:
            alike = difflib.get_close_matches(name, graph.named)
            raise InputError(
                f"the model has no tensor {name!r}" + (f". Similar: {', '.join(map(repr, alike))}" if alike else "")
            )
    return replace(graph, results=tuple(graph.named[name] for name in names), result_names=names)


def _with_shapes(graph: Graph, shapes: Shapes) -> Graph:
    """A graph has lost the file's constants, so its sizes can be fixed, but those that are fixed cannot change."""
    from strop.builder.substitution import substituted

    types = {value.name: value.type for value in graph.parameters}
    for name, shape in shapes.items():
        if name not in types:
            raise InputError(f"there is no input {name!r}. The model takes: {', '.join(map(repr, types))}")
        if not isinstance(shape, list) or not all(isinstance(size, int) and size >= 0 for size in shape):
            raise InputError(f"the shapes of a Graph can only be fixed to numbers, got {shape!r} for {name!r}")
    sizes = bind_shapes((name, types[name], [int(size or 0) for size in shape]) for name, shape in shapes.items())
    return substituted(graph, sizes) if sizes else graph

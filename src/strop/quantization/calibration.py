"""Streams samples through the float graph, and judges from them which tensors can be rounded, and how."""

import math
from collections.abc import Iterable, Iterator, Sequence

from strop.builder.quantized import spanning
from strop.builder.replay import Replayer
from strop.ir.graph import Graph, Value
from strop.ir.structure import Uses
from strop.ir.types import Array, DType, Quantization
from strop.ops.composites import Activation
from strop.ops.movement import Concat
from strop.passes.matching import PRODUCTS, under_views
from strop.quantization.layers import Layer
from strop.quantization.placement import given_quantization, lower_bound
from strop.quantization.ranges import calibrated
from strop.quantization.samples import Sample
from strop.quantization.schemes import Options
from strop.quantization.statistics import FAR_APART, Statistics
from strop.session import Session

JOINING = "joins very different ranges"
_MOST_NARROW = 0.25  # of the power of a layer's result, which may come from narrow channels of its input


class Calibrated:
    """What the samples show of the inputs of some layers, and of other tensors."""

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        others: Iterable[Value],
        samples: Iterable[Sample],
        options: Options,
    ) -> None:
        self._options, watched = options, [*(layer.input for layer in layers), *others]
        self._seen = {x: Statistics(x) for whole in watched for x in (whole, *_parts(whole))}
        answers = [x for x in _after_the_last_products(graph) if x in self._seen]
        channels_first = {x: Statistics(x, 1) for x in graph.results if x in answers and x.rank > 2}
        _observe(graph, [*self._seen.items(), *channels_first.items()], samples)

        # In an answer, each channel counts. But inside a network, training has all but shut many of them off.
        joining = {x for x in answers if self._seen[x].narrow.any()}
        joining |= {x for x, seen in channels_first.items() if seen.narrow.any()}
        joining |= {layer.input for layer in layers if _depends_on_narrow_channels(layer, self._seen[layer.input])}
        self._objections = {x: self._objection(x, joining) for x in watched}
        uses = Uses.of(graph)
        self._before_hard_swish = {
            x for x in self._seen if uses.count(x) and uses.only_read_by(x, lambda n: n.op == Activation("hard_swish"))
        }
        self._types: dict[Value, tuple[DType, Quantization]] = {}

    def _objection(self, x: Value, joining: set[Value]) -> str:
        seen = self._seen[x]
        if given_quantization(x):
            return ""
        if (reason := seen.why_no_range()) or lower_bound(x) is not None:
            return reason
        unlike_parts = any(0 < self._seen[part].reach < seen.reach / FAR_APART for part in _parts(x))
        return JOINING if unlike_parts or x in joining or under_views(x)[0] in joining else ""

    def why_not_rounded(self, x: Value) -> str:
        return self._objections.get(x, "is inside a branch or a loop")

    def means(self, x: Value) -> Array | None:
        """Those of the channels, if the samples tell."""
        return seen.means if (seen := self._seen.get(x)) and not seen.why_no_range() else None

    def type_of(self, x: Value) -> tuple[DType, Quantization]:
        if x not in self._types:
            self._types[x] = self._chosen_type(x)
        return self._types[x]

    def _chosen_type(self, x: Value) -> tuple[DType, Quantization]:
        if given := given_quantization(x):
            return given[0].dtype, given[1]
        dtype = self._options.activations
        assert dtype
        if self._options.integer_io and (low := lower_bound(x)) is not None:
            return dtype, spanning(low, dtype)
        floor = -3 if x in self._before_hard_swish else -math.inf  # which makes zero of all below
        return dtype, calibrated(self._seen[x], self._options, dtype, floor)


def _observe(graph: Graph, watched: Sequence[tuple[Value, Statistics]], samples: Iterable[Sample]) -> None:
    if not watched:
        for _ in samples:  # others may be watching them
            pass
        return
    replayer = Replayer(graph).run()
    outputs = {str(i): replayer.new[x] for i, (x, _) in enumerate(watched)}
    with Session(replayer.closed(outputs=outputs), seed=0, cache=False) as session:
        for sample in samples:
            for (_, seen), array in zip(watched, sample.run(session).values(), strict=False):
                seen.add(array)


def _depends_on_narrow_channels(layer: Layer, seen: Statistics) -> bool:
    if seen.why_no_range() or not seen.narrow.any():
        return False
    effects = seen.reaches**2 * layer.gains()
    return bool(effects[seen.narrow].sum() > _MOST_NARROW * effects.sum())


def _parts(x: Value) -> Iterator[Value]:
    """What is concatenated in x, at any depth."""
    whole = under_views(x)[0]
    for part in whole.operands if isinstance(whole.op, Concat) else ():
        if part.data is None:
            yield from (part, *_parts(part))


def _after_the_last_products(graph: Graph) -> set[Value]:
    before = set[Value]()
    for node in reversed(graph.nodes):
        if isinstance(node.op, PRODUCTS) or not before.isdisjoint(node.outputs):
            before.update(node.inputs)
    return {x for node in graph.nodes for x in node.outputs} - before

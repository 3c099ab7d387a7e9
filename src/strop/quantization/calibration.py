"""Streams samples through the float graph, and judges from them which tensors can be rounded, and how."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from strop.builder.quantized import spanning
from strop.builder.replay import Replayer
from strop.ir.graph import Graph, Value
from strop.ir.structure import Uses
from strop.ir.types import I16, Array, DType, Quantization
from strop.ops.linear import MatMul
from strop.ops.movement import Concat
from strop.passes.matching import PRODUCTS, under_views
from strop.quantization.channels import groups
from strop.quantization.covariance import Covariance
from strop.quantization.equalizing import Equalized, Equalizer
from strop.quantization.layers import Layer
from strop.quantization.placement import Placement, given_quantization, lower_bound
from strop.quantization.ranges import Range, calibrated, covering
from strop.quantization.samples import Sample
from strop.quantization.schemes import Options
from strop.quantization.statistics import FAR_APART, Statistics, channel_count
from strop.session import Session

JOINING = "joins very different ranges"
_MOST_NARROW = 0.25  # of the power of a layer's result, which may come from narrow channels of its input


class Calibrated:
    """What the samples show of the inputs of some layers, and of other tensors."""

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        placement: Placement,
        samples: Iterable[Sample],
        options: Options,
    ) -> None:
        self._options, watched = options, [*(layer.input for layer in layers), *placement.rounded]
        self._seen = {x: Statistics(x) for whole in watched for x in (whole, *_parts(whole))}
        answers = [x for x in _after_the_last_products(graph) if x in self._seen]
        channels_first = {x: Statistics(x, 1) for x in graph.results if x in answers and x.rank > 2}
        compensated = filter(_has_one_matrix, layers) if options.compensates else ()
        self.covariances = {layer: Covariance(layer) for layer in compensated}
        watchers: list[tuple[Value, Statistics | Covariance]] = [*self._seen.items(), *channels_first.items()]
        watchers += [(layer.input, covariance) for layer, covariance in self.covariances.items()]
        _observe(graph, watchers, _limits(graph, answers, options), samples)

        # In an answer, each channel counts. But inside a network, training has all but shut many of them off.
        joining = {x for x in answers if self._seen[x].narrow.any()}
        joining |= {x for x, seen in channels_first.items() if seen.narrow.any()}
        self._objections = {x: self._objection(x, joining) for x in watched}
        self.equalized = self._equalized(graph, layers, placement, answers) if options.equalizes else Equalized()
        joining |= {layer.input for layer in layers if self._depends_on_narrow_channels(layer)}
        self._objections = {x: self._objection(x, joining) for x in watched}
        self._types: dict[Value, tuple[DType, Quantization]] = {}

    def _equalized(
        self, graph: Graph, layers: Sequence[Layer], placement: Placement, answers: Sequence[Value]
    ) -> Equalized:
        unfit = [*answers, *(x for x, reason in self._objections.items() if reason)]
        rounding = [
            layer
            for layer in layers
            if (self._options.activations or layer.is_dense)
            and not self._seen[layer.input].why_no_range()
            and all(map(channel_count, (layer.input, layer.output)))
        ]
        equalizer = Equalizer(graph, rounding, self._seen, self._options)
        return equalizer.run(groups(graph, rounding, placement, unfit), placement.rounded)

    def _depends_on_narrow_channels(self, layer: Layer) -> bool:
        seen = self._seen[layer.input]
        if seen.why_no_range() or not (narrow := seen.narrow_over(self.equalized.scales.get(layer.input, 1))).any():
            return False
        effects = seen.reaches**2 * layer.gains()
        return bool(effects[narrow].sum() > _MOST_NARROW * effects.sum())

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
        """Those of the channels, over their scales, if the samples tell."""
        seen = self._seen.get(x)
        return seen.means / self.equalized.scales.get(x, 1) if seen and not seen.why_no_range() else None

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
        return dtype, covering(*self.equalized.ranges.get(x) or calibrated(self._seen[x], self._options, dtype), dtype)


def _limits(graph: Graph, answers: Sequence[Value], options: Options) -> dict[Value, Range]:
    """For tensors that only one function reads, the range beyond which it is flat. Values there need no steps,
    except in an answer, whose smallest scores must keep their order."""
    flat = 13 if options.activations == I16 else 8  # a sigmoid is then within a sixth of a step of its end
    uses, limits = Uses.of(graph), dict[Value, Range]()
    for node in graph.nodes:
        x = node.inputs[0] if node.inputs else None
        if x and uses.only_reader(x) and node.op.name == "hard_swish":
            limits[x] = -3, math.inf
        elif x and uses.only_reader(x) and node.op.name == "sigmoid" and x not in answers:
            limits[x] = -flat, flat
    return limits


def _observe(
    graph: Graph,
    watched: Sequence[tuple[Value, Statistics | Covariance]],
    limits: Mapping[Value, Range],
    samples: Iterable[Sample],
) -> None:
    if not watched:
        for _ in samples:  # others may be watching them
            pass
        return
    replayer = Replayer(graph).run()
    tensors = list(dict.fromkeys(x for x, _ in watched))
    outputs = {str(i): replayer.new[x] for i, x in enumerate(tensors)}
    with Session(replayer.closed(outputs=outputs), seed=0, cache=False) as session:
        for sample in samples:
            arrays = dict(zip(tensors, sample.run(session).values(), strict=False))
            for x, seen in watched:
                seen.add(arrays[x].clip(*limits[x]) if x in limits else arrays[x])


def _has_one_matrix(layer: Layer) -> bool:
    return layer.weights.ndim == 2 or not isinstance(layer.node.op, MatMul)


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

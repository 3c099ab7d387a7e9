"""Streams samples through the float graph, and judges from them which tensors can be rounded, and how."""

from collections.abc import Iterable, Iterator, Sequence

from strop.ir.graph import Graph, Value
from strop.ir.types import I16, Array, DType, Quantization, integer_range
from strop.ops.movement import Concat
from strop.passes.matching import PRODUCTS, under_views
from strop.quantization.layers import Layer
from strop.quantization.placement import given_quantization, lower_bound
from strop.quantization.ranges import calibrated
from strop.quantization.replay import Replay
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
        self._types: dict[Value, tuple[DType, Quantization]] = {}
        replay = Replay(graph).replayed()
        session = Session(replay.closed(outputs={str(i): replay[x] for i, x in enumerate(self._seen)}), seed=0)
        with session:
            for sample in samples:
                for seen, array in zip(self._seen.values(), sample.run(session).values(), strict=False):
                    seen.add(array)
        self._objections = {x: self._objection(x) for x in watched}
        joining = [x for x in _after_the_last_products(graph) if x in self._seen and self._narrow(x).any()]
        joining += [layer.input for layer in layers if self._depends_on_narrow_channels(layer)]
        self._objections.update({x: JOINING for x in joining if self._objections.get(x) == "" and _is_free(x)})

    def _objection(self, x: Value) -> str:
        seen = self._seen[x]
        if given_quantization(x):
            return ""
        unlike = any(0 < self._seen[part].reach < seen.reach / FAR_APART for part in _parts(x))
        return seen.why_no_range() or JOINING * unlike

    def _narrow(self, x: Value) -> Array:
        """The channels that one range for all would leave with too few steps."""
        seen = self._seen[x]
        return (seen.reaches > 0) & (seen.reaches < seen.reach / FAR_APART)

    def _depends_on_narrow_channels(self, layer: Layer) -> bool:
        """In an output, each channel counts. But a network has many inside it that training has all but shut off."""
        if self._objections[layer.input] or not (narrow := self._narrow(layer.input)).any():
            return False
        effects = self._seen[layer.input].reaches ** 2 * layer.gains()
        return bool(effects[narrow].sum() > _MOST_NARROW * effects.sum())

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
        if (low := lower_bound(x)) is None or not self._options.integer_io:
            return dtype, calibrated(self._seen[x], self._options, dtype)
        # LiteRT's integer kernels for these functions take no other.
        in_bytes = Quantization.of((1 - low) / 256, integer_range(dtype)[0] - 128 * low)
        return dtype, Quantization.of(2**-15) if dtype == I16 else in_bytes


def _is_free(x: Value) -> bool:
    """Whether its range is the quantizer's to choose."""
    return not given_quantization(x) and lower_bound(x) is None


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

"""Rewrites of whole graphs. A back end runs `defined_arithmetic`; the compiler then runs `optimize` and `lower`."""

from collections.abc import Callable

from strop.ir.graph import Graph
from strop.ir.structure import without_dead_code
from strop.ir.types import is_half
from strop.ops.attention import Attention
from strop.ops.decoding import BlockMatMul, BlockRows
from strop.ops.quantized import Dequantize
from strop.ops.reduction import Softmax
from strop.passes import (
    arithmetic,
    attention,
    halves,
    hoisting,
    idioms,
    layout,
    lowering,
    packed,
    products,
    reordering,
    stored,
    sums,
    transposed,
    unpacking,
    views,
    windows,
)
from strop.passes.composites import expand_composites, is_norm
from strop.passes.engine import RuleSet, rewrite

__all__ = ["defined_arithmetic", "integer_forms", "lower", "optimize", "recognise_attention"]

_ALWAYS = RuleSet(views.MERGING, packed.PACKING, arithmetic.IDENTITIES)
_ATTENTION = RuleSet(_ALWAYS, idioms.SOFTMAX, attention.RECOGNISING)
_LAYOUT = RuleSet(_ALWAYS, layout.SINKING, idioms.IDIOMS, idioms.SOFTMAX)
_FOLDING = RuleSet(
    _ALWAYS,
    views.SETTLING,
    hoisting.HOISTING,
    arithmetic.REASSOCIATING,
    windows.WINDOWS,
    reordering.REORDERING,
    products.FOLDING,
)
_REQUANTIZING = RuleSet(_ALWAYS, hoisting.HOISTING, stored.STORED, sums.REQUANTIZING)
_KEEPING_PACKED = RuleSet(packed.PACKING, unpacking.KEEPING_PACKED)
_LOWERING = RuleSet(views.MERGING, lowering.LOWERING, transposed.LOWERING, unpacking.UNPACKING)


def _is_quantized(graph: Graph) -> bool:
    return any(isinstance(node.op, Dequantize) for node in graph.walk())


def defined_arithmetic(graph: Graph, keeps: Callable[..., bool] = is_norm) -> Graph:
    """The graph with narrow floats and quantized tensors in the steps that define their results on every back end.

    Composites are expanded, but for those that the back end `keeps`.
    """
    graph = expand_composites(graph, lambda op, *inputs: isinstance(op, BlockMatMul | BlockRows) or keeps(op, *inputs))
    if any(is_half(x.dtype) for node in graph.walk() for x in node.inputs):
        graph = rewrite(without_dead_code(graph), halves.WIDENING)
    return integer_forms(graph)


def integer_forms(graph: Graph) -> Graph:
    """Quantized operators in the exact integer steps that every back end takes, so that all give the same bits."""
    if not _is_quantized(graph):
        return graph
    return rewrite(rewrite(without_dead_code(graph), _REQUANTIZING), sums.SUMMING)


def recognise_attention(graph: Graph) -> Graph:
    """For a back end with a kernel for it. It comes before `optimize` changes the exporter's spelling."""
    if not any(isinstance(node.op, Softmax | Attention) or node.op.name == "exp" for node in graph.walk()):
        return graph
    return rewrite(without_dead_code(graph), _ATTENTION)


def optimize(graph: Graph) -> Graph:
    """A cheaper graph with the same inputs and outputs, which any back end or file format can still take."""
    return rewrite(rewrite(without_dead_code(graph), _LAYOUT), _FOLDING)


def lower(graph: Graph, *, for_vectors: bool = True) -> Graph:
    """The graph in the operators that there are kernels for. A CPU's vectors want long rows of neighbours."""
    graph = without_dead_code(graph)
    if for_vectors and (planar := rewrite(graph, layout.PLANES)) is not graph:
        graph = without_dead_code(optimize(planar))
    rules = RuleSet(_LOWERING, lowering.ROWS) if for_vectors else _LOWERING
    lowered = rewrite(rewrite(graph, _KEEPING_PACKED) if _is_quantized(graph) else graph, rules)
    return graph if lowered is graph else rewrite(lowered, _FOLDING)

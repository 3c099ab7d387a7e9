"""Rewrites of whole graphs. A back end runs `defined_arithmetic`; the compiler then runs `optimize` and `lower`."""

from strop.ir.graph import Graph
from strop.ir.structure import without_dead_code
from strop.ir.types import is_half
from strop.ops.quantized import Dequantize
from strop.passes import (
    arithmetic,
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
from strop.passes.composites import expand_composites
from strop.passes.engine import RuleSet, rewrite

__all__ = ["defined_arithmetic", "integer_forms", "lower", "optimize"]

_ALWAYS = RuleSet(views.MERGING, packed.PACKING, arithmetic.IDENTITIES)
_LAYOUT = RuleSet(_ALWAYS, layout.SINKING, idioms.IDIOMS)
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


def defined_arithmetic(graph: Graph) -> Graph:
    """The graph with narrow floats and quantized tensors in the steps that define their results on every back end."""
    graph = expand_composites(graph)
    if any(is_half(x.dtype) for node in graph.walk() for x in node.inputs):
        graph = rewrite(without_dead_code(graph), halves.WIDENING)
    return integer_forms(graph)


def integer_forms(graph: Graph) -> Graph:
    """Quantized operators in the exact integer steps that every back end takes, so that all give the same bits."""
    if not _is_quantized(graph):
        return graph
    return rewrite(rewrite(without_dead_code(graph), _REQUANTIZING), sums.SUMMING)


def optimize(graph: Graph) -> Graph:
    """A cheaper graph with the same inputs and outputs, which any back end or file format can still take."""
    return rewrite(rewrite(without_dead_code(graph), _LAYOUT), _FOLDING)


def lower(graph: Graph) -> Graph:
    """The graph in the operators that the compiler has kernels for."""
    graph = without_dead_code(graph)
    lowered = rewrite(rewrite(graph, _KEEPING_PACKED) if _is_quantized(graph) else graph, _LOWERING)
    return graph if lowered is graph else rewrite(lowered, _FOLDING)

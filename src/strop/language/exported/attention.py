"""Gives an exported decoder's plain causal attention a cache in pages, whose kernel reads the keys where they lie."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strop.builder.replay import Replayer
from strop.builder.symbolic import content
from strop.ir.dims import Dim, Symbol, known, substitute, symbols
from strop.ir.graph import Graph, Node, Value, Variable
from strop.ir.pages import PAGE
from strop.ir.structure import without_dead_code
from strop.ir.types import F16, F32, I32, I64, U16, DType, TensorType
from strop.language.decoder import as_cached, cache_places
from strop.language.exported.caches import PAGED
from strop.language.exported.masks import BARING
from strop.ops.attention import Attention
from strop.ops.base import ints
from strop.ops.decoding import BlockMatMul, CachedAttention
from strop.ops.movement import Concat, Expand, Reshape, Transpose
from strop.passes import halves, recognise_attention
from strop.passes.engine import Rewriter, RuleSet, rewrite


def appended(variable: Variable) -> Value | None:
    """The rows that a run adds to the variable, if it does no more than that."""
    after = variable.after
    return after.operands[1] if after.op == Concat(0) and after.operands[:-1] == (variable.before,) else None


def made_causal(graph: Graph, past: Dim, new: Dim) -> Graph:
    """Hides later tokens from all attention to the cache. For a single new token, that changes nothing."""
    rules = RuleSet()

    @rules.on(Attention)
    def causal(b: Rewriter, op: Attention, q: Value, k: Value, v: Value, offset: Value, *extras: Value) -> Value | None:
        if (q.shape[2], k.shape[2], op.ahead, op.behind, op.hidden) != (new, past + new, None, None, -math.inf):
            return None
        return b.add(replace(op, ahead=0), q, k, v, b.tensor(past, I64), *extras)

    return rewrite(recognise_attention(graph), rules)


def with_pages(graph: Graph, past: Dim, new: Dim) -> Graph:
    """Every variable of the graph must have `past` rows, and be `appended` to."""
    has_halves = any(x.before.dtype == F16 for x in graph.variables)
    is_quantized = any(isinstance(node.op, BlockMatMul) for node in graph.nodes)
    bare = rewrite(recognise_attention(_in_float32(graph) if has_halves else graph), BARING)
    b = _Paging(bare, past, new, U16 if has_halves or is_quantized else F32).run()  # as in decoder.py
    whole = b.whole()
    kept = [x for x in whole.variables if x.name not in b.paged]
    paged = without_dead_code(replace(whole, variables=(*kept, *b.paged.values())))
    dropped = {x.before for x in whole.variables if x.name in b.paged}
    is_needed = any(x in dropped for node in paged.nodes for x in node.inputs)  # by something other than attention
    return graph if is_needed or not b.paged else paged


def _in_float32(graph: Graph) -> Graph:
    """Attention is recognised only in float32. The weights stay narrow."""
    b = Replayer(graph)
    wide = {
        x.name: b.parameter(TensorType(F32, x.before.shape), x.name) for x in graph.variables if x.before.dtype == F16
    }
    b.new.update({x.before: b.cast(wide[x.name], F16) for x in graph.variables if x.name in wide})
    variables = []
    for x in b.run().whole().variables:
        if x.name in wide and x.initial is not None:
            x = Variable(x.name, x.initial.astype(F32), wide[x.name], b.cast(x.after, F32))
        variables.append(x)
    return rewrite(without_dead_code(replace(b.whole(), variables=tuple(variables))), halves.DROPPING)


class _Paging(Replayer):
    def __init__(self, graph: Graph, past: Dim, new: Dim, cache_type: DType) -> None:
        super().__init__(graph)
        self._past, self._count, self._pages = past, new, Symbol("pages", typical=16).dim
        self._rows = {x.after: x for x in graph.variables}
        self._type = cache_type
        self.paged: dict[str, Variable] = {}

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        op = node.op
        if not isinstance(op, Attention) or not self._is_plain(op, *node.inputs):
            return self.copied(node, inputs)
        q, (keys, values) = inputs[0], map(self._variable_of, node.inputs[1:3])
        if not keys or not values or keys.before.shape != values.before.shape:
            return self.copied(node, inputs)
        scale = ints(q.shape[3:])[0] ** -0.5 if op.scale is None else op.scale
        cached = CachedAttention(scale, None if op.behind is None else op.behind + 1)
        pages, starts = self.iota(self._pages, I32)[None], self.tensor([self._past], I32)
        y = self.add(cached, self.move_axis(q, 1, 2), self._written(keys), self._written(values), pages, starts)
        return [self.move_axis(y, 1, 2)]

    def _is_plain(self, op: Attention, q: Value, k: Value, v: Value, offset: Value, *extras: Value) -> bool:
        start = content(offset)
        is_causal = op.ahead == 0 and start is not None and bool((start == self._past).all())
        suits = q.dtype == F32 and (q.shape[0], q.shape[2]) == (1, self._count) and known(q.shape[1::2]) is not None
        return is_causal and suits and not extras and not op.cap

    def _variable_of(self, x: Value) -> Variable | None:
        """The one whose next value x is, as [1, heads, time, size]. Each of its heads may be repeated."""
        views, source = [], x
        while isinstance(source.op, Reshape | Transpose | Expand):
            views.append(source.op)
            (source,) = source.operands
        variable, sizes = self._rows.get(source), dict.fromkeys(symbols(self._past, self._count), 3)
        shape = known(substitute(size, sizes) for size in source.shape)
        if not variable or x.dtype != F32 or not shape or len(shape) != 4 or shape[1] != 1:
            return None
        if any(symbols(*view.dims()) - sizes.keys() for view in views):
            return None
        numbers = seen = np.arange(np.prod(shape), dtype=I32).reshape(shape)
        for view in reversed(views):
            seen = view.substituted(sizes).evaluate(seen)
        expected = np.repeat(numbers.transpose(1, 2, 0, 3), seen.shape[1] // shape[2], 1)
        return variable if np.array_equal(seen, expected) else None

    def _written(self, old: Variable) -> Value:
        if old.name not in self.paged:
            rows = self.squeeze(self.new[old.after.operands[1]], [1])
            heads, size = ints(rows.shape[1:])
            name, positions = PAGED + old.name, self.cast(self.iota(self._count) + self._past, I32)
            before = self.parameter(TensorType(self._type, (self._pages, heads, PAGE, size)), name)
            places = cache_places(self, positions // PAGE, positions, heads)
            after = self.scatter_nd(before, places, as_cached(self, rows, self._type))
            self.paged[old.name] = Variable(name, np.empty((0, heads, PAGE, size), self._type), before, after)
        return self.paged[old.name].after

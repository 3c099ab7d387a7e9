"""Lets one run of an exported decoder feed several sequences, with the inputs of strop's own decoder.

Their tokens lie side by side, as if they were one sequence's. That is right if only the paged attention sees a token's
neighbours, and only its position tells where it is. Both are proved first.
"""

from collections.abc import Sequence

from strop.builder.replay import Replayer
from strop.builder.substitution import substituted
from strop.ir.dims import Dim, Symbol, symbols
from strop.ir.graph import Graph, Node, Value
from strop.ir.pages import PAGE
from strop.ir.types import I32, TensorType
from strop.language.decoder import cache_places
from strop.language.exported.caches import PAGED, SHARED
from strop.ops.attention import RotaryEmbedding
from strop.ops.decoding import BlockRows, CachedAttention
from strop.ops.elementwise import Map
from strop.ops.indexing import Gather, ScatterND
from strop.ops.sizes import Dims, Iota
from strop.passes.independence import Rows, Tracer


def batched(graph: Graph, past: Dim, new: Dim) -> Graph:
    """The graph itself, if its tokens are not proved to be independent."""
    if not all(x.name.startswith(PAGED) for x in graph.variables) or not _are_independent(graph, past, new):
        return graph
    sequences, tokens = Symbol("sequences", 1, typical=1).dim, Symbol("tokens", 1, typical=256).dim
    b = _Batching(substituted(graph, dict.fromkeys(symbols(new), sequences * tokens)), past, sequences, tokens)
    result = b.run().closed(b.inputs)
    result.metadata[SHARED] = ""
    return result


def _gives_positions(node: Node, past: Dim, new: Dim) -> bool:
    """Whether it is past + [0, 1, ..., new − 1]."""
    ops = [x.op for x in node.inputs]
    return node.op == Map("add") and Iota(new) in ops and any(isinstance(x, Dims) and x.values == (past,) for x in ops)


def _are_independent(graph: Graph, past: Dim, new: Dim) -> bool:
    places = {x for node in graph.nodes for x in node.outputs if node.op == Iota(new) or node.symbols & symbols(past)}
    for node in graph.nodes:
        read = node.inputs[:-1] if isinstance(node.op, CachedAttention) else node.inputs
        if not places.isdisjoint(read) and not _gives_positions(node, past, new):
            return False
    if any(symbols(guard.dim) & symbols(past) for guard in graph.guards):
        return False
    tracer = _TokenTracer(new, graph)
    tracer.trace(graph, [Rows(1), None, None])
    return tracer.mixer is None


class _TokenTracer(Tracer):
    def __init__(self, new: Dim, graph: Graph) -> None:
        super().__init__(new)
        self._wanted, self._caches = graph.parameters[2], {x.before for x in graph.variables}

    def operator(self, node: Node, rows: list[Rows | None]) -> Rows | None:
        match node.op, rows:
            case (Iota(), []) | (BlockRows(), [Rows(0, 1), None]):
                return Rows(0)
            case (CachedAttention(), [Rows(1, 1), *_]) | (RotaryEmbedding(), [Rows(2, 1), Rows(1, 1), Rows(1, 1)]):
                return rows[0]
            case ScatterND(), [None, _, Rows(0, 1)] if node.inputs[0] in self._caches:
                return None
            case Gather(0), [Rows(0, 1), None] if node.inputs[1] is self._wanted:
                return None
        return super().operator(node, rows)


class _Batching(Replayer):
    def __init__(self, graph: Graph, past: Dim, sequences: Dim, count: Dim) -> None:
        super().__init__(graph)
        self._past, self._count, self._caches = past, sequences * count, {x.before for x in graph.variables}
        self._tokens = self.parameter(TensorType(I32, (sequences, count)), "tokens")
        self._starts = self.parameter(TensorType(I32, (sequences,)), "starts")
        self._pages = self.parameter(TensorType(I32, (sequences, Symbol("length", typical=16).dim)), "pages")
        self._positions = self._starts[:, None] + self.iota(count, I32)
        self.new[graph.parameters[0]] = self.reshape(self._tokens, [1, self._count])
        self.inputs = [self._tokens, self._starts, self._pages, self.new[graph.parameters[2]]]

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        result = node.outputs[0]
        if _gives_positions(node, self._past, self._count):
            return [self.cast(self.reshape(self._positions, result.shape), result.dtype)]
        if isinstance(node.op, CachedAttention):
            q = self.reshape(inputs[0], [*self._tokens.shape, *result.shape[2:]])
            return [self.reshape(self.add(node.op, q, *inputs[1:3], self._pages, self._starts), result.shape)]
        if isinstance(node.op, ScatterND) and node.inputs[0] in self._caches:
            pages = self.gather_elements(self._pages, self._positions // PAGE, 1)
            inputs = inputs[0], cache_places(self, pages, self._positions, result.shape[1]), inputs[2]
        return self.copied(node, inputs)

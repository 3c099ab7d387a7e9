"""Finds the variables and the carried values that can change where they lie, at the cost of the change alone."""

from collections.abc import Mapping

from strop.ir.graph import Graph, Node, Value
from strop.ops.indexing import ScatterND
from strop.ops.movement import Concat
from strop.schedule.fusion import Fusion, Group, unaliased


def appended_parts(old: Value, new: Value) -> tuple[Value, ...] | None:
    """The values whose bytes follow those of `old` in `new`, if that is how `new` is made."""
    if not isinstance(op := new.op, Concat) or unaliased(new.operands[0]) is not old:
        return None
    return new.operands[1:] if all(size == 1 for size in new.shape[: op.axis]) else None


def scatters_between(old: Value, new: Value) -> list[Node] | None:
    """The scatters that make `new` of `old`, if nothing else does."""
    chain = []
    while (new := unaliased(new)) is not old:
        if new.node is None or not isinstance(new.op, ScatterND):
            return None
        chain.append(new.node)
        new = new.operands[0]
    return chain


def may_overwrite(scatter: Node, graph: Graph, fusion: Fusion, times: Mapping[Group | Node, int]) -> bool:
    """Whether nothing needs the scatter's data as it was. `times` says when each group runs."""
    data, *others = scatter.inputs
    if unaliased(data) in map(unaliased, (*others, *graph.sinks)):
        return False
    while data not in fusion.readers:
        (data,) = data.operands
    if data is not unaliased(data):  # a copy of it was stored anyway
        return False
    readers = fusion.readers[data]
    (own,) = (reader for reader in readers if isinstance(reader, Group) and reader.node is scatter)
    return all(times[reader] <= times[own] for reader in readers)

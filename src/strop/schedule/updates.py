"""Finds the variables and the carried values that can change where they lie, at the cost of the change alone."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from strop.ir.graph import Graph, Node, Role, Value
from strop.ops.indexing import ScatterND
from strop.ops.movement import Concat
from strop.schedule.fusion import ALIASES, Fusion, Group, Pipeline, may_fail, unaliased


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


def last_overwrites(
    graph: Graph, fusion: Fusion, order: Sequence[Group | Node | Pipeline], pairs: Iterable[tuple[Value, Value]]
) -> dict[Value, Group]:
    """Of the pairs of a variable's old and new value, the old ones that a group may overwrite as it computes the new.

    The group must be among the plain loops at the end of the run that cannot fail, as an optimizer's updates are.
    """
    times: dict[Group | Node, int] = {}
    for time, step in reversed(list(enumerate(order))):
        if not isinstance(step, Group) or step.node.op.role is not Role.POINTWISE:
            break
        if any(may_fail(node) for node, _ in _fused(step.node, fusion)):
            break
        times[step] = time
    groups = {step.result: step for step in times if isinstance(step, Group)}
    sinks, found = Counter(map(unaliased, graph.sinks)), {}
    for old, new in pairs:
        group = groups.get(unaliased(new))
        if group is None or new.shape != old.shape or sinks[old] or sinks[group.result] > 1:
            continue
        is_last_reader = all(times.get(reader, -1) <= times[group] for reader in fusion.readers[old])
        if is_last_reader and all(aligned for node, aligned in _fused(group.node, fusion) if old in node.inputs):
            found[old] = group
    return found


def _fused(last: Node, fusion: Fusion) -> set[tuple[Node, bool]]:
    """The nodes of a loop's kernel, each with whether it reads its operands only at the position being written."""
    pending, found = [(last, True)], set()
    while pending:
        node, aligned = pending.pop()
        aligned &= node.op.role is Role.POINTWISE or isinstance(node.op, ALIASES)
        if (node, aligned) not in found:
            found.add((node, aligned))
            fused = (x for x in node.inputs if x not in fusion.readers)
            pending += [(x.node, aligned and x.size == last.outputs[0].size) for x in fused if x.node]
    return found

"""The gradients of branches and loops. Each computes its body again, and goes back through that.

So a loop keeps only its carried values for each iteration, and not all that its body computes.
"""

from collections.abc import Iterable, Sequence

from strop.builder.control import Step
from strop.builder.rearranging import step_of
from strop.builder.replay import ValueMap
from strop.builder.substitution import substituted
from strop.errors import UnsupportedError
from strop.ir.dims import Dim
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ops.control import If, Loop
from strop.passes.gradients.engine import Differentiator, Sums, Term, is_counted, is_real, rule


def _through(
    b: Differentiator,
    graph: Graph,
    arguments: Sequence[Value],
    wanted: Iterable[Value],
    seeds: Iterable[tuple[Value, Value | None]],
) -> Sums:
    new = ValueMap(b.new_constant, zip(graph.parameters, arguments, strict=True))
    return b.backward(b.record(without_dead_code(graph), new, wanted), seeds)


def _terms(count: int, positions: Iterable[int], gradients: Iterable[Value]) -> list[Term]:
    """For a control node's inputs, of which the first is its condition."""
    found = dict(zip(positions, gradients, strict=True))
    return [None, *map(found.get, range(count))]


@rule(If)
def branch(
    b: Differentiator, op: If, gradients: Sequence[Value | None], condition: Value, *arguments: Value
) -> list[Term]:
    active = [i for i, x in enumerate(b.node.inputs[1:]) if x in b.tape.active]

    def backward(graph: Graph) -> list[Value]:
        if any(x.shape != type_.shape for x, type_ in zip(graph.results, op.types, strict=True)):
            raise UnsupportedError("a branch whose sides give different shapes has no gradient")
        wanted = [graph.parameters[i] for i in active]
        sums = _through(b, graph, arguments, wanted, zip(graph.results, gradients, strict=True))
        return [sums.total(x) or sums.zeros(x) for x in wanted]

    with b.at(b.node.source):
        return _terms(
            len(arguments), active, b.branch(condition, lambda: backward(op.then), lambda: backward(op.otherwise))
        )


@rule(Loop)
def loop(b: Differentiator, op: Loop, gradients: Sequence[Value | None], go: Value, *arguments: Value) -> list[Term]:
    """Runs from the last iteration to the first. It carries the gradients of what was carried, and the sums so far of
    the gradients of what the body reads from outside."""
    node, limit = b.node, op.limit
    if not is_counted(node) or limit is None:
        raise UnsupportedError(
            f"{node.source}: a loop has a gradient only if its length is known before it starts, and its values keep "
            "their shapes. Train only the parameters after it"
        )
    history, zeros = b.tape.history[node], Sums(b).zeros
    carried = [i for i in range(op.carried) if is_real(arguments[i])]
    read = [i for i in range(op.carried, len(arguments)) if node.inputs[1 + i] in b.tape.active]

    def iteration(count: Dim, *state: Value) -> Step:
        time = limit - 1 - count
        body = substituted(op.body, {op.iteration: time})
        wanted, results = [body.parameters[i] for i in (*carried, *read)], body.results[1:]
        seeds = [(results[i], g) for i, g in zip(carried, state, strict=False)]
        seeds += zip(wanted[len(carried) :], state[len(carried) :], strict=True)
        seeds += [(results[i], step_of(b, g, time)) for i, g in enumerate(gradients) if g and i >= op.carried]
        given = [*(step_of(b, stack, time) for stack in history), *arguments[op.carried :]]
        sums = _through(b, body, given, wanted, seeds)
        return Step([sums.total(x) or zeros(x) for x in wanted])

    initial = [*(gradients[i] or zeros(node.outputs[i]) for i in carried), *(zeros(arguments[i]) for i in read)]
    return _terms(len(arguments), [*carried, *read], b.loop(iteration, initial, limit=limit))

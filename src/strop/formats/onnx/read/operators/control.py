"""If, Loop, Scan and SequenceMap. Sequences and optionals cross their borders in boxes."""

from collections.abc import Callable, Sequence

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.rearranging import step_of
from strop.errors import ModelError
from strop.formats.common.registry import check_rank
from strop.formats.onnx.read.containers import Boxed, Item, Kind, as_item, as_tensor, as_value, boxed
from strop.formats.onnx.read.operators.sequences import element_at, inserted, length_of
from strop.formats.onnx.read.registry import Node, counted, operator, required
from strop.formats.onnx.read.scope import Subgraph
from strop.ir.dims import MAX_SIZE, Dim
from strop.ir.graph import Value

_WITH_CONTAINERS = "to pass sequences and optionals"


def _crossing(b: GraphBuilder, items: Sequence[Item], kinds: list[Kind]) -> list[Value]:
    """The items as values. `kinds` learns from them."""
    kinds[:] = [Kind.of(item).merged(kind) for item, kind in zip(items, kinds, strict=True)]
    return [as_value(b, x) if kind.is_tensor else boxed(b, x).value for x, kind in zip(items, kinds, strict=True)]


@operator("If", python=_WITH_CONTAINERS, ranks="one")
def branch(b: GraphBuilder, node: Node, condition: Value) -> tuple[Item, ...]:
    then, otherwise = node["then_branch"], node["else_branch"]
    if condition.data is not None:
        return tuple(then() if condition.data.item() else otherwise())
    others = counted(otherwise.gives, len(then.gives), "outputs of each branch")
    kinds = [x.merged(y) for x, y in zip(then.gives, others, strict=True)]
    results = b.branch(condition, lambda: _crossing(b, then(), kinds), lambda: _crossing(b, otherwise(), kinds))
    return tuple(map(as_item, results, kinds))


@operator("Loop", containers=True, python=_WITH_CONTAINERS)
def loop(b: GraphBuilder, node: Node, trips: Item, condition: Item, *initial: Item) -> tuple[Item, ...]:
    body: Subgraph = node["body"]
    count, kinds = len(initial), list(counted(body.takes, len(initial) + 2, "inputs of its body")[2:])
    if len(body.gives) <= count:
        raise ModelError(f"its body must give a condition and {count} values, got {len(body.gives)} outputs")

    def step(iteration: Dim, *carried: Value) -> Step:
        counter, running = (
            b.reshape(b.tensor(x), [1] * (kind.rank or 0))
            for x, kind in zip((iteration, True), body.takes, strict=False)
        )
        go, *results = body(counter, running, *map(as_item, carried, kinds))
        stacked = [as_tensor(item, "a scan output") for item in results[count:]]
        # The specification ignores the body's condition in a loop that is given none. But exporters write `break` so,
        # and ONNX Runtime obeys it.
        return Step(_crossing(b, results[:count], kinds), stacked, as_tensor(go, "the condition"))

    limit = None if trips is None else b.one_dim(as_tensor(trips, "the trip count"), "the trip count")
    if isinstance(limit, int) and limit >= MAX_SIZE:  # exporters' way to write a while loop
        limit = None
    go = condition is None or as_tensor(condition, "the condition")
    results = b.loop(step, _crossing(b, initial, kinds), limit=limit, go=go, peels=True)
    return *map(as_item, results, kinds), *results[count:]


def _scanned(
    b: GraphBuilder, body: Callable[..., Sequence[Item]], states: Sequence[Value], inputs: Sequence[Value]
) -> list[Value]:
    """The last states, then the stacked outputs, of running `body` along the first axis of the inputs."""
    with b.rules() as rules:
        rules.require(all(x.rank for x in inputs), "a scalar cannot be scanned")
        for x in inputs[1:]:
            rules.equal(inputs[0].shape[0], x.shape[0], "the lengths of the scanned inputs")

    def step(iteration: Dim, *carried: Value) -> Step:
        results = [as_tensor(x, "an output") for x in body(*carried, *(step_of(b, x, iteration) for x in inputs))]
        return Step(results[: len(states)], results[len(states) :])

    return b.loop(step, states, limit=inputs[0].shape[0])


def _directed(b: GraphBuilder, values: Sequence[Value], backwards: Sequence[int] | None) -> list[Value]:
    backwards = counted(backwards or [0] * len(values), len(values), "directions")
    return [b.flip(x, 0) if back else x for x, back in zip(values, backwards, strict=True)]


def _state_count(node: Node, given: Sequence[Value]) -> int:
    if node["num_scan_inputs"] > len(given):
        raise ModelError(f"num_scan_inputs is {node['num_scan_inputs']}, but it has {len(given)} inputs")
    return len(given) - int(node["num_scan_inputs"])


@operator("Scan")
def scan(b: GraphBuilder, node: Node, first: Value | None = None, *others: Value) -> tuple[Value, ...]:
    if node.version < 9:
        return _batched_scan(b, node, first, *others)
    given = (required(first, 0), *others)
    count = _state_count(node, given)
    axes = counted(node.get("scan_input_axes") or [0] * (len(given) - count), len(given) - count, "scanned axes")
    inputs = [b.move_axis(x, axis, 0) for x, axis in zip(given[count:], axes, strict=True)]
    results = _scanned(b, node["body"], given[:count], _directed(b, inputs, node.get("scan_input_directions")))
    outputs = _directed(b, results[count:], node.get("scan_output_directions"))
    axes = counted(node.get("scan_output_axes") or [0] * len(outputs), len(outputs), "axes of the outputs")
    return *results[:count], *(b.move_axis(x, 0, axis) for x, axis in zip(outputs, axes, strict=True))


def _batched_scan(b: GraphBuilder, node: Node, lengths: Value | None, *given: Value) -> tuple[Value, ...]:
    """Opset 8 scans axis 1 for each index of axis 0, and pads the outputs of short sequences."""
    count = _state_count(node, given)
    for x in given[count:]:
        check_rank(x, "2+", "a scanned input")

    def one(*row: Value) -> list[Value]:
        longest = row[count].shape[0]
        length = b.one_dim(row[-1], "a sequence's length", low=0) if lengths else longest
        inputs = _directed(b, [b.narrow(x, 0, 0, length) for x in row[count : len(given)]], node.get("directions"))
        results = _scanned(b, node["body"], row[:count], inputs)
        padded = (b.pad(x, [0] * x.rank, [longest - length] + [0] * (x.rank - 1)) for x in results[count:])
        return [*results[:count], *(b.reshape(x, [longest, *x.shape[1:]]) for x in padded)]

    return tuple(_scanned(b, one, [], [*given, lengths] if lengths else given))


@operator("SequenceMap", containers=True, python="where the sequence is known only at run time")
def sequence_map(b: GraphBuilder, node: Node, first: Item, *others: Item) -> tuple[Item, ...]:
    body: Subgraph = node["body"]
    inputs = [
        Boxed(x.value, x.kind.merged(kind)) if isinstance(x, Boxed) else x
        for x, kind in zip((first, *others), counted(body.takes, len(others) + 1, "inputs of its body"), strict=True)
    ]

    def mapped(index: Dim) -> list[Value]:
        arguments = (x if isinstance(x, Value) else element_at(b, x, b.tensor(index)) for x in inputs)
        return [as_tensor(result, "an output") for result in body(*arguments)]

    if isinstance(first, list):
        rows = [mapped(index) for index in range(len(first))]
        return tuple([row[output] for row in rows] for output in range(len(body.gives)))
    kinds = [Kind(sequence=True)] * len(body.gives)

    def step(index: Dim, *so_far: Value) -> Step:
        grown = [inserted(b, Boxed(box, Kind(sequence=True)), x) for box, x in zip(so_far, mapped(index), strict=True)]
        return Step(_crossing(b, grown, kinds))

    results = b.loop(step, [boxed(b, []).value] * len(kinds), limit=length_of(b, first))
    return tuple(map(as_item, results, kinds))

"""Scatters, and the journal that takes one back.

Threads run in no order, but the last update of a place must win. So a team first looks whether a later row of updates
has the same place as its own. Only the last one writes, and it combines all of them in order if that is asked for.
"""

from __future__ import annotations

from strop.backends.gpu.codegen.memory import QUAD, Tensor, run_from
from strop.backends.gpu.codegen.scalars import Scalar
from strop.backends.gpu.kernels.evaluate import apply_function, evaluate
from strop.backends.gpu.kernels.kernel import THREADS, Kernel, lanes_for, power_of_two
from strop.backends.gpu.kernels.rows import MOST_THREADS, Team, rows_of
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Node
from strop.ir.types import BOOL, I32, I64, DType
from strop.ops.indexing import ScatterND
from strop.schedule.buffers import Buffer
from strop.schedule.elements import Checked, Operand, Sink


def _parts(node: Node) -> tuple[Shape, Shape, Shape]:
    """The shapes of the list of updates, of the axes that their indices point into, and of one update."""
    data, indices, _ = node.inputs
    count = dims.evaluate(indices.shape[-1], {})
    return indices.shape[:-1], data.shape[:count], data.shape[count:]


def tunings(node: Node) -> list[Team]:
    rows, _, row = map(dims.product, _parts(node))
    members = power_of_two(max(dims.typical(row) / QUAD, dims.typical(rows) / 64), MOST_THREADS)
    return [Team(max(THREADS, members), members)]


def _journal(k: Kernel, rows: Dim, dtype: DType) -> tuple[Tensor, Tensor]:
    """For each update, the row that it overwrote or −1; and then the old contents of those rows."""
    return Tensor(k, k.journal(), I32), Tensor(k, k.journal(), dtype, dims.round_up(rows, QUAD))


def scatter(k: Kernel, node: Node, inputs: list[Operand], team: Team, sink: Sink, *, journalled: bool) -> None:
    op, (_, indices, updates), (listed, indexed, inner) = node.op, inputs, _parts(node)
    assert isinstance(op, ScatterND)
    rows, width = dims.product(listed), dims.product(inner)
    lanes = lanes_for(width)

    def coordinates(number: Dim) -> Shape:
        index = dims.unflatten(number, listed)
        checked = [Checked(I64, indices.element((*index, i)), size, node) for i, size in enumerate(indexed)]
        return tuple(k.bind(evaluate(k, x).to(I32)) for x in checked)

    def target(number: Dim) -> Scalar:
        return k.index(dims.flatten(coordinates(number), indexed))

    def update(number: Dim, position: Dim) -> Scalar:
        return evaluate(k, updates.element((*dims.unflatten(number, listed), *dims.unflatten(position, inner))))

    with rows_of(k, (rows, team.members), [1], team, 8 * dims.ceildiv(rows + width, team.members)) as row:
        own = row.start[0]
        start = coordinates(own)
        place, is_overwritten = k.index(dims.flatten(start, indexed)), k.variable(k.constant(False, BOOL))
        for later in k.range(own + 1 + row.member, rows, team.members):
            is_overwritten.value = is_overwritten.value | target(later).equals(place)
        (loses,) = row.combined([is_overwritten.value], lambda a, b: [a[0] | b[0]])
        if journalled:
            with row.leading():
                _journal(k, rows, updates.dtype)[0].store([own], [loses.select(-1, place)])
        with k.when(row.is_live & ~loses):
            for i in k.range(row.member, width // lanes, team.members):
                positions = run_from(i * lanes, lanes)
                olds = [sink.store((*start, *dims.unflatten(j, inner))).place for j in positions]
                if journalled:
                    saved = _journal(k, rows, updates.dtype)[1]
                    saved.store([own * width + j for j in positions], [evaluate(k, old) for old in olds])
                if op.combine:
                    totals = [k.variable(evaluate(k, old)) for old in olds]
                    for number in k.range(own + 1, most=rows):
                        with k.when(target(number).equals(place)):
                            for total, j in zip(totals, positions, strict=True):
                                total.value = apply_function(op.combine, total.value, update(number, j))
                    news = [total.value for total in totals]
                else:
                    news = [update(own, j) for j in positions]
                k.tensor(olds[0].buffer, olds[0].dtype).store([old.offset for old in olds], news)


def undo(k: Kernel, node: Node, variable: Buffer) -> None:
    """Puts back what a scatter has overwritten."""
    rows, _, width = map(dims.product, _parts(node))
    places, saved = _journal(k, rows, node.outputs[0].dtype)
    with k.each(rows * width, rows * width * 8) as position:
        number, column = k.coordinates(position, [rows, width])
        with k.when((place := places.load(number)) >= 0):
            k.tensor(variable, saved.dtype).store([k.bind(place) * width + column], [saved.load(position)])

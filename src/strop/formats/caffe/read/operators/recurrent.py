"""LSTM and RNN, over inputs [time, streams, ...]."""

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError, UnsupportedError
from strop.formats.caffe.read.registry import Layer, lowers
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32


@lowers(
    "LSTM RNN",
    "recurrent_param",
    learns=True,
    num_output=0,
    expose_hidden=False,
    weight_filler=None,
    bias_filler=None,
    debug_info=None,
)
def _recurrent(b: GraphBuilder, layer: Layer, x: Value, continues: Value, *others: Value) -> list[Value]:
    """`continues` is 0 where a sequence starts. Then may come an input that all steps share, and the first state.

    State that is not exposed lasts from one run to the next.
    """
    lstm, width, x = layer.type == "LSTM", layer.positive("num_output"), b.flatten(x, 2)
    (steps, streams, _), gates, parts = x.shape, width * (4 if lstm else 1), ["h", "c"] if lstm else ["h"]
    shared = len(others) - len(parts) * layer["expose_hidden"]
    if shared not in (0, 1):
        raise ModelError(f"it cannot take {len(others) + 2} inputs")
    driven = b.dense(x, layer.blob([gates, x.shape[2]]), layer.blob([gates]))
    for static in map(b.flatten, others[:shared]):
        driven += b.dense(static, layer.blob([gates, static.shape[1]]))
    recurrence, continues = layer.blob([gates, width]), b.reshape(continues, [steps, streams, 1])

    def step(time: Dim, *state: Value) -> Step:
        h, *cell = (part * continues[time] for part in state)
        total = driven[time] + b.dense(h, recurrence)
        if not lstm:
            return Step([h := b.tanh(total)], [h])
        admit, keep, show, candidate = b.split(total, 4, 1)
        c = b.sigmoid(keep) * cell[0] + b.sigmoid(admit) * b.tanh(candidate)
        return Step([h := b.sigmoid(show) * b.tanh(c), c], [h])

    names = [] if layer["expose_hidden"] else [f"{layer.name}.{part}" for part in parts]
    if names and not isinstance(streams, int):
        raise UnsupportedError("the number of streams must be fixed: give it with `shapes`")
    for name in names:
        b.variable(name, b.full([streams, width], 0, F32))
    initial = list(map(b.read, names)) or [b.reshape(part, [streams, width]) for part in others[shared:]]
    *final, y = b.loop(step, initial, limit=steps)
    for name, part in zip(names, final, strict=False):
        b.assign(name, part)
    if not lstm:
        y = b.tanh(b.dense(y, layer.blob([width, width]), layer.blob([width])))
    return [y] if names else [y, *(part[None] for part in final)]

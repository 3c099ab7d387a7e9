"""The generic kernel: a thread for each element of the result, or for four neighbours."""

from strop.backends.gpu.codegen.memory import run_from
from strop.backends.gpu.kernels.evaluate import write
from strop.backends.gpu.kernels.kernel import Kernel, lanes_for
from strop.ir import dims
from strop.schedule.elements import Sink, instructions


def loop(k: Kernel, sink: Sink) -> None:
    size = dims.product(sink.shape)
    lanes, cost = lanes_for(size), instructions(sink.store((0,) * len(sink.shape)))
    with k.each(size // lanes, size * cost) as position:
        write(k, sink, [dims.unflatten(i, sink.shape) for i in run_from(position * lanes, lanes)])

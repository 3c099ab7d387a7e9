"""What users get as `strop.GraphBuilder`: the methods that docs/builder.md lists, and no others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import numpy.typing as npt

from strop.builder import GraphBuilder as Full
from strop.builder.core import Operand
from strop.builder.layers import Layout
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32

P = ParamSpec("P")
R = TypeVar("R")


def _forwarded(method: Callable[Concatenate[Full, P], R]) -> Callable[Concatenate[GraphBuilder, P], R]:
    @functools.wraps(method)
    def forward(self: GraphBuilder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(self._full, *args, **kwargs)

    return forward


class GraphBuilder:
    """Builds a network from code. `layout` is that of images, where a layer is not told another."""

    def __init__(self, *, layout: Layout = "NCHW") -> None:
        self._full = Full(layout=layout, keeps_composites=True)

    @property
    def metadata(self) -> dict[str, str]:
        return self._full.metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, str]) -> None:
        self._full.metadata = metadata

    def cast(self, x: Operand, dtype: npt.DTypeLike) -> Value:
        return self._full.cast(x, dtype)

    def random_uniform(self, shape: Sequence[Dim], dtype: npt.DTypeLike = F32) -> Value:
        """In [0, 1), different at each run, and repeatable through `Session(seed=...)`."""
        return self._full.random_uniform(shape, dtype)

    def random_normal(self, shape: Sequence[Dim], dtype: npt.DTypeLike = F32) -> Value:
        """Mean 0 and variance 1."""
        return self._full.random_normal(shape, dtype)

    input = _forwarded(Full.input)
    constant = _forwarded(Full.constant)
    weights = _forwarded(Full.weights)
    tensor = _forwarded(Full.tensor)
    name = _forwarded(Full.name)
    output = _forwarded(Full.output)
    graph = _forwarded(Full.graph)

    conv = _forwarded(Full.conv)
    conv_transpose = _forwarded(Full.conv_transpose)
    max_pool = _forwarded(Full.max_pool)
    avg_pool = _forwarded(Full.avg_pool)
    global_avg_pool = _forwarded(Full.global_avg_pool)
    global_max_pool = _forwarded(Full.global_max_pool)
    resize = _forwarded(Full.resize)
    dense = _forwarded(Full.dense)
    scale = _forwarded(Full.scale)
    batch_norm = _forwarded(Full.batch_norm)
    layer_norm = _forwarded(Full.layer_norm)
    normalize = _forwarded(Full.normalize)
    prelu = _forwarded(Full.prelu)

    relu = _forwarded(Full.relu)
    relu6 = _forwarded(Full.relu6)
    leaky_relu = _forwarded(Full.leaky_relu)
    elu = _forwarded(Full.elu)
    gelu = _forwarded(Full.gelu)
    sigmoid = _forwarded(Full.sigmoid)
    tanh = _forwarded(Full.tanh)
    silu = _forwarded(Full.silu)
    mish = _forwarded(Full.mish)
    softplus = _forwarded(Full.softplus)
    hard_sigmoid = _forwarded(Full.hard_sigmoid)
    hard_swish = _forwarded(Full.hard_swish)
    softmax = _forwarded(Full.softmax)
    log_softmax = _forwarded(Full.log_softmax)
    clip = _forwarded(Full.clip)
    where = _forwarded(Full.where)
    matmul = _forwarded(Full.matmul)
    add_n = _forwarded(Full.add_n)
    map = _forwarded(Full.map)

    sum = _forwarded(Full.sum)
    mean = _forwarded(Full.mean)
    reduce = _forwarded(Full.reduce)
    arg_reduce = _forwarded(Full.arg_reduce)
    cumulate = _forwarded(Full.cumulate)
    top_k = _forwarded(Full.top_k)
    nonzero = _forwarded(Full.nonzero)
    suppress = _forwarded(Full.suppress)

    reshape = _forwarded(Full.reshape)
    squeeze = _forwarded(Full.squeeze)
    transpose = _forwarded(Full.transpose)
    move_axis = _forwarded(Full.move_axis)
    flip = _forwarded(Full.flip)
    tile = _forwarded(Full.tile)
    concat = _forwarded(Full.concat)
    stack = _forwarded(Full.stack)
    unsqueeze = _forwarded(Full.unsqueeze)
    expand = _forwarded(Full.expand)
    flatten = _forwarded(Full.flatten)
    split = _forwarded(Full.split)
    pad = _forwarded(Full.pad)
    gather = _forwarded(Full.gather)
    gather_elements = _forwarded(Full.gather_elements)
    gather_nd = _forwarded(Full.gather_nd)
    scatter_elements = _forwarded(Full.scatter_elements)
    scatter_nd = _forwarded(Full.scatter_nd)
    full = _forwarded(Full.full)
    range = _forwarded(Full.range)

    quantization = staticmethod(Full.quantization)
    quantize = _forwarded(Full.quantize)
    dequantize = _forwarded(Full.dequantize)

    branch = _forwarded(Full.branch)
    while_loop = _forwarded(Full.while_loop)
    variable = _forwarded(Full.variable)
    read = _forwarded(Full.read)
    assign = _forwarded(Full.assign)

"""A small graph for each operator that has a gradient, and seeded random graphs."""

import zlib

import numpy as np

import strop
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.recurrent import gru_cell, unrolled
from strop.ops.attention import Attention, RotaryEmbedding
from strop.ops.spatial import Sampling, Window
from tests.passes.random_graphs import FloatMaker


class Case:
    """`build(b, *weights)` gives the output. The weights have these shapes, and lie between `low` and `high`.

    A size "n" varies, and is 3. With `ties`, the weights are small whole numbers, and only PyTorch can judge.
    A graph that `misleads` has a true slope that autograd does not find in its spelling.
    """

    def __init__(self, build, *shapes, low=-2, high=2, ties=False, misleads=False):
        self.build, self.shapes, self.low, self.high, self.ties = build, shapes, low, high, ties
        self.misleads = misleads

    def weights(self):
        random = np.random.default_rng(zlib.crc32(repr(self.shapes).encode()))
        arrays = [random.uniform(self.low, self.high, [1 if n == "n" else n for n in shape]) for shape in self.shapes]
        return [np.round(x) for x in arrays] if self.ties else arrays

    def graph(self, weights, dtype):
        """The graph, and its feeds."""
        b, values, feeds = strop.GraphBuilder(layout="NHWC"), [], {}
        for i, (shape, array) in enumerate(zip(self.shapes, weights, strict=True)):
            values.append(b.weights(array, dtype, name=f"w{i}"))
            if "n" in shape:
                values[-1] = values[-1] * b.input(f"x{i}", shape, dtype)
                sizes = [3 if n == "n" else n for n in shape]
                feeds[f"x{i}"] = np.random.default_rng(i).uniform(0.5, 1, sizes).astype(dtype)
        b.output("y", self.build(b, *values))
        return b.graph(), feeds


def mapped(function, *shapes, **options):
    return Case(lambda b, *xs: b.map(function, *xs), *(shapes or [(3, 4)]), **options)


def convolution(x, w, *windows, groups=1):
    return Case(lambda b, x, w: b.convolve(x, w, windows, groups=groups), x, w)


def transposed(x, w, *windows, groups=1):
    return Case(lambda b, x, w: b.convolve_transposed(x, w, windows, groups=groups), x, w)


def scatter(combine, **options):
    return Case(
        lambda b, x, u: b.scatter_nd(x, b.constant([[2], [0], [-2]]), u, combine=combine), (4, 3), (3, 3), **options
    )


def attention(op, *extras, masks=()):
    def build(b, q, k, v, *more):
        return b.composite(op, q, k, v, b.constant(0), *more, *map(b.constant, masks))

    return Case(build, ("n", 2 * op.group, 3, 4), (1, 2, 5, 4), ("n", 2, 5, 3), *extras)


def resize(size, offset, *, linear):
    return Case(lambda b, x: b.resample(x, [Sampling(1, size, 8, offset, 2 * size)], linear=linear), (2, 4, 3))


def gru(b, gates, weights, first):
    cell = gru_cell(b, weights, None, b.sigmoid, b.tanh, reset_last=True)
    outputs, last = unrolled(b, cell, gates, [first], b.constant([3, 1]), backwards=True)
    return outputs + last


def nested_loops(b, x, w):
    def outer(i, h):
        (h,) = b.loop(lambda j, h: Step([b.tanh(h @ w + x[:, i + j])]), [h], limit=2)
        return Step([h], [h * h])

    return b.loop(outer, [x[:, 0]], limit=2)[1]


def branches(b, x, w):
    return b.stack([b.branch(sign * b.sum(x) > 0, lambda: [b.tanh(x @ w)], lambda: [x * x])[0] for sign in (1, -1)])


def with_zeros(x):
    return x * np.array([[1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1]])


def zero_at_the_weights(b, x):
    """Zeros that have a gradient, unlike those of `with_zeros`."""
    return x - (1 - with_zeros(1)) * Case(None, (3, 4)).weights()[0].astype(x.dtype)


PAIR, IMAGE = ((2, 3, 4), (3, 1)), ("n", 7, 6, 4)
SOME_KEYS = np.array([[0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [0, 1, 1, 1, 1]], bool)
SMOOTH = "exp expm1 sin cos atan sinh cosh tanh asinh erf sigmoid gelu neg abs"
CASES = {
    **{name: mapped(name) for name in SMOOTH.split()},
    **{name: mapped(name, low=1.1, high=3) for name in ("sqrt", "log", "log1p", "acosh")},
    **{name: mapped(name, low=-0.9, high=0.9) for name in ("tan", "asin", "acos", "atanh")},
    **{name: Case(lambda b, x, name=name: b.map(name, x) * x, (3, 4)) for name in ("floor", "ceil", "round", "sign")},
    **{name: mapped(name, *PAIR) for name in ("add", "sub", "mul", "min", "max", "atan2", "rem", "mod")},
    **{name: mapped(name, *PAIR, low=0.5) for name in ("div", "pow")},
    "floor_div": Case(lambda b, x, y: x // y * x, *PAIR),
    "powers": Case(lambda b, x: x**2 + x**3 + 2**x + abs(x) ** 1.5, (3, 4)),
    "where": Case(lambda b, x, y: b.where(x > y, x * x, y), *PAIR),
    "an arm that is not taken": Case(lambda b, x: b.elu(x * 1000, 0.5) / 1000, (3, 4), misleads=True),
    "require": Case(lambda b, x: b.require(x, x < 9, "too large"), (3, 4)),
    "cast": Case(lambda b, x: b.cast(b.cast(x, "float64") * 3, x.dtype), (3, 4)),
    **{
        name: Case(lambda b, x, name=name: getattr(b, name)(x * 4), (3, 8))
        for name in ("relu", "relu6", "hard_swish", "hard_sigmoid", "elu", "softplus", "silu", "mish")
    },
    "prelu": Case(lambda b, x, slope: b.leaky_relu(x, slope), *PAIR),
    "softplus at zero": Case(lambda b, x: b.softplus(zero_at_the_weights(b, x)), (3, 4), misleads=True),
    "kinks": Case(lambda b, x: b.relu6(x * 3) + b.leaky_relu(x, 0.1) + abs(x) + b.elu(x), (5, 8), ties=True),
    "maxima that tie": mapped("max", *PAIR, ties=True),
    "broadcast of a size that varies": Case(
        lambda b, x, y: b.sum(x, 0, keep=True)[: x.shape[0] // 2] * y, ("n", 2), ("n", 2)
    ),
    "views": Case(lambda b, x: b.expand(b.reshape(b.transpose(x, [2, 0, 1]), [8, 1, 3]), [8, 2, 3]), (2, 3, 4)),
    "slices": Case(lambda b, x: x[1:, ::-2, 1::3], ("n", 5, 8)),
    "thin slices": Case(lambda b, x: x[3] * x[-1] + x[3], (20, 4)),
    "a slice that starts where a size says": Case(lambda b, x: x[-2:, ::2], ("n", 5)),
    "concat": Case(lambda b, x, y: b.concat([x, y, x], 0), ("n", 3), (2, 3)),
    "pad": Case(lambda b, x, fill: b.pad(x, [1, 2], [0, -1], fill=fill), ("n", 4), (1,)),
    **{
        f"{mode} pad": Case(lambda b, x, mode=mode: b.pad(x, [1, 2], [2, 1], mode=mode), (3, 4))
        for mode in ("edge", "reflect", "symmetric", "wrap")
    },
    "embedding": Case(lambda b, x: b.gather(x, [[1, -1], [1, 0]]) @ b.transpose(x, [1, 0]), (5, 3)),
    "gather": Case(lambda b, x: b.gather(x, [[1, -1], [1, 0]], 1), ("n", 4, 2)),
    "gather_elements": Case(lambda b, x: b.gather_elements(x, b.constant([[1, 1], [0, -1]]), 1), (3, 4)),
    "gather_nd": Case(lambda b, x: b.gather_nd(x, b.constant([[1, 2], [1, 2], [0, -1]])), (2, 3, 4)),
    "top_k": Case(lambda b, x: b.top_k(x, 2)[0], (3, 5)),
    **{f"scatter {combine}": scatter(combine) for combine in (None, "add", "mul", "min", "max")},
    "scatter with zeros": scatter("mul", ties=True),
    "nearest": resize(7, 0, linear=False),
    "doubled": resize(8, 0, linear=False),
    "linear": resize(7, -3, linear=True),
    **{
        f"reduce {f}": Case(lambda b, x, f=f: b.reduce(f, x, [0, 2]), ("n", 3, 4)) for f in ("add", "mul", "min", "max")
    },
    **{f"cumulate {f}": Case(lambda b, x, f=f: b.cumulate(f, x, 1), (3, 4)) for f in ("add", "mul", "min", "max")},
    "mean": Case(lambda b, x: b.mean(x, 0), ("n", 4)),
    "reduce with ties": Case(lambda b, x: b.reduce("max", x, 1) + b.cumulate("max", x, 1)[:, -2], (4, 9), ties=True),
    "a product with zeros": Case(lambda b, x: b.reduce("mul", zero_at_the_weights(b, x), 1), (3, 4)),
    "a running product with zeros": Case(lambda b, x: b.cumulate("mul", zero_at_the_weights(b, x), 1), (3, 4)),
    "softmax": Case(lambda b, x: b.softmax(x, 1) + b.softmax(x), ("n", 3, 9)),
    "log_softmax": Case(lambda b, x: b.log_softmax(x, 1) + b.log_softmax(x), ("n", 3, 9)),
    "layer norm": Case(lambda b, x, gain, bias: b.layer_norm(x, gain, bias), ("n", 9), (9,), (9,)),
    "rms norm": Case(lambda b, x: b.normalize(x, [0, 2], centre=False), (2, 3, 4)),
    "dense": Case(lambda b, x, w, bias: b.dense(x, w, bias), ("n", 2, 4), (5, 4), (5,)),
    "batched product": Case(lambda b, x, w: x @ w, ("n", 1, 2, 4), (2, 4, 3)),
    "batch norm": Case(
        lambda b, x, w, gain, bias: b.relu(b.batch_norm(b.conv(x, w), gain, bias, [1.0, 2], [3.0, 4])),
        *(IMAGE, (2, 4, 1, 1), (2,), (2,)),
    ),
    "convolution": convolution(IMAGE, (3, 3, 4, 5), Window(3, 1, 1, 1, 1), Window(3, 2, 1, 0, 1)),
    "dilated groups": convolution(IMAGE, (2, 3, 2, 6), Window(2, 3, 2, 3, 0), Window(3, 1, 2), groups=2),
    "depthwise": convolution(IMAGE, (3, 3, 1, 8), Window(3, 2, 1, 1, 1), Window(3, 1, 1, 1, 1), groups=4),
    "convolution of any length": convolution((1, "n", 2), (2, 2, 3), Window(2, 2, 1, 1, 1)),
    "convolution of a volume": convolution((1, 3, 4, 3, 2), (2, 2, 1, 2, 3), Window(2), Window(2, 2), Window(1, 2)),
    "transposed": transposed((2, 3, 2, 4), (3, 2, 2, 6), Window(3, 2, 1, 1, -1), Window(2, 3, 2, -1, 2), groups=2),
    "max pool": Case(lambda b, x: b.max_pool(x, 3, stride=2, padding=1), IMAGE),
    "max pool with ties": Case(lambda b, x: b.max_pool(x, 3, stride=2, padding=1), (2, 7, 6, 4), ties=True),
    "dilated max pool": Case(lambda b, x: b.pool("max", x, [Window(2, 3, 2, 1, 0), Window(3, 1, 2)]), IMAGE),
    "max pool of any length": Case(lambda b, x: b.max_pool(x, 2, stride=1), (2, "n", 3)),
    "average pool": Case(lambda b, x: b.avg_pool(x, 3, stride=2, padding=1, ceil=True), IMAGE),
    "attention": attention(Attention()),
    "grouped causal attention": attention(Attention(0.7, 2, ahead=0, cap=3.0), (3, 5)),
    "attention with a sink": attention(Attention(has_sink=True), (2, 1, 1)),
    "queries that see nothing": attention(Attention(zero_hidden_rows=True), masks=[SOME_KEYS]),
    "a mild mask": attention(Attention(hidden=-3.0), masks=[SOME_KEYS]),
    "rotary": Case(
        lambda b, x, cos, sin: b.composite(RotaryEmbedding(), x, cos, sin), ("n", 2, 3, 6), (1, 3, 2), (1, 3, 2)
    ),
    "gru": Case(gru, ("n", 2, 9), (3, 9), (2, 3)),
    "nested loops": Case(nested_loops, (2, 3, 4), (4, 4)),
    "branches": Case(branches, ("n", 4), (4, 4)),
}


def target_for(graph, feeds):
    (y,) = strop.Session(graph, backend="reference").run(feeds).values()
    return np.random.default_rng(0).standard_normal(y.shape).astype(y.dtype)


class _AllWeights(GraphBuilder):
    """Every float constant that is not a scalar is a weight."""

    def constant(self, data, dtype=None, *, quantization=None):
        value = super().constant(data, dtype, quantization=quantization)
        if not value.rank or self.is_folding:
            return value
        self.unnamed_weights += 1
        return self.as_weight(value, f"w{self.unnamed_weights}", learnt=True)

    is_folding = False

    def _fold(self, *arguments):
        self.is_folding = True
        try:
            return super()._fold(*arguments)
        finally:
            self.is_folding = False


class _Maker(FloatMaker):
    STEPS = tuple(step for step in FloatMaker.STEPS if step is not FloatMaker.jump)

    def __init__(self, seed):
        super().__init__(seed)
        self.b, self.inputs = _AllWeights(tracks_weights=True), 0
        self.start = self.input(self.shape())
        self.pool = [self.start * self.noise(1) + self.noise(1)]


def random_graph(seed):
    """A graph, its feeds, and a target for its first output."""
    maker = _Maker(seed)
    maker.b.output("y", maker.grow(10))
    graph = maker.b.graph()
    feeds = {x.name: maker.noise(*map(maker.size, x.shape)) for x in graph.parameters}
    return graph, feeds, target_for(graph, feeds)


def assert_close(got, expected, tolerance):
    """Each gradient is judged by its own largest element, but for those that are only rounding errors beside others."""
    assert got.keys() == expected.keys()
    floor = 1e-2 * max(np.abs(x).max(initial=0) for x in expected.values()) + tolerance
    for name, x in expected.items():
        assert got[name].shape == x.shape, name
        error = np.abs(got[name] - x).max(initial=0) / max(np.abs(x).max(initial=0), floor)
        assert error <= tolerance, f"the gradient of {name} is wrong by {error:.1e}"

"""Seeded random graphs, rich in the shapes that rules look for and in near misses of them."""

import math
import random

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.ir.dims import evaluate, known, product, symbols
from strop.ir.types import Quantization, integer_range
from strop.ops.foreign import PYTHON_FUNCTIONS
from strop.ops.spatial import Sampling, Window

MOST_ELEMENTS = 3000
PYTHON_FUNCTIONS["numpy.tanh"] = np.tanh


class Maker:
    """Grows a graph a step at a time. A step takes a value and gives a new one, or None if it does not suit."""

    def __init__(self, seed):
        self.b, self.random, self.numbers = GraphBuilder(), random.Random(seed), np.random.default_rng(seed)
        self.sizes = {"n": self.pick(1, 2, 3), "h": self.pick(4, 5, 6), "w": self.pick(3, 6, 8)}
        self.pool, self.inputs = [], 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share=0.5):
        return self.random.random() < share

    def axis(self, x):
        return self.random.randrange(x.rank)

    def noise(self, *shape):
        return self.numbers.standard_normal(shape).astype(np.float32)

    def size(self, dim):
        """The size in the run that the test makes; one that data decides is at most 4."""
        return evaluate(dim, {symbol: self.sizes.get(symbol.name, 4) for symbol in symbols(dim)})

    def input(self, shape, dtype="float32", **options):
        self.inputs += 1
        return self.b.input(f"x{self.inputs}", shape, dtype, **options)

    def shape(self):
        batch, height, width = (name if self.chance(0.3) else self.sizes[name] for name in "nhw")
        channels = self.pick(1, 2, 4, 6, 8)
        image = [batch, channels, height, width]
        return self.pick(image, image, [batch, height, width, channels], [batch, channels, width], [height, 12])

    def grow(self, count):
        for _ in range(count):
            x = self.pool[-1] if self.chance(0.8) else self.pick(*self.pool)
            y = self.pick(*self.STEPS)(self, x)
            if y is not None and y.rank in range(1, 7) and 0 < self.size(y.size) <= MOST_ELEMENTS:
                self.pool.append(y)
        return self.pool[-1]

    def graph(self, count):
        self.grow(count)
        for i, y in enumerate([self.pool[-1], *(x for x in self.pool[:-1] if self.chance(0.12))]):
            self.b.output(f"y{i}", y)
        return self.b.graph()

    def constant(self, x):
        """One that broadcasts to x: a scalar, a vector along some axis, or more."""
        axes = self.pick([], [], [1], [x.rank - 1], [self.axis(x)], [self.axis(x), self.axis(x)])
        shape = [size if axis in axes and isinstance(size, int) else 1 for axis, size in enumerate(x.shape)]
        while shape and shape[0] == 1 and self.chance(0.7):
            shape.pop(0)
        if self.chance(0.15):
            return np.full(shape, self.pick(1, 2, 0.5, -1), np.float32)
        return np.asarray(self.numbers.uniform(0.5, 1.5, shape) * self.pick(1, 1, -1), np.float32)

    def partner(self, x):
        return self.pick(*(y for y in (x, *self.pool) if (y.shape, y.dtype) == (x.shape, x.dtype)))

    def windows(self, space, *, dilate=True):
        windows = []
        for length in space:
            size, dilation = self.pick(1, 1, 2, 3, 3), self.pick(1, 1, 2) if dilate else 1
            padding = [self.random.randrange(size) for _ in "ab"] if self.chance() else [0, 0]
            window = Window(size, self.pick(1, 1, 2, 3), dilation, *padding)
            if self.chance(0.15):
                window = window.same(length)
            if isinstance(length, int) and self.chance(0.15):
                window = Window(length)
            windows.append(window if self.size(window.count(length)) > 0 else Window(1))
        return windows

    def on_image(self, x, layer):
        """A channels-last layer, on x as it is or as a reader of channels-first files wraps it."""
        if not 3 <= x.rank <= 5:
            return None
        first = self.chance(0.7)
        image = self.b.move_axis(x, 1, -1) if first else x
        if not isinstance(image.shape[-1], int) or image.shape[-1] > 24:
            return None
        return self.b.move_axis(layer(image), -1, 1) if first else layer(image)

    def filter(self, x, windows):
        channels = x.shape[-1]
        groups = self.pick(1, 1, channels, math.gcd(channels, 2))
        weights = self.noise(*(w.size for w in windows), channels // groups, groups * self.pick(1, 2, 4))
        return weights / np.float32(math.sqrt(weights[..., 0].size)), groups

    def transpose(self, x):
        return self.b.transpose(x, self.random.sample(range(x.rank), x.rank))

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        match self.pick("merge", "merge", "split", "flatten", "unit", "swap"):
            case "merge":
                shape[axis : axis + 2] = [product(shape[axis : axis + 2])]
            case "split" if shape[axis] % 2 == 0:
                shape[axis : axis + 1] = self.pick([2, shape[axis] // 2], [shape[axis] // 2, 2])
            case "flatten":
                shape[1:] = [product(shape[1:])]
            case "swap":
                shape[axis : axis + 2] = shape[axis : axis + 2][::-1]
            case _:
                shape = [size for size in shape if size != 1] if 1 in shape else [*shape[:axis], 1, *shape[axis:]]
        return self.b.reshape(x, shape)

    def shuffle(self, x):
        if x.rank < 3 or x.shape[1] % 2 != 0:
            return None
        split = self.b.reshape(x, [x.shape[0], 2, x.shape[1] // 2, *x.shape[2:]])
        return self.b.reshape(self.b.move_axis(split, 1, 2), x.shape)

    def slice(self, x):
        start, stop, step = self.pick((1, None, 1), (0, -1, 1), (None, None, -1), (None, None, 2), (0, 1, 1))
        return self.b.slice(x, self.axis(x), start, stop, step)

    def expand(self, x):
        return self.b.expand(x, [self.pick(1, 3) if size == 1 else size for size in x.shape])

    def concat(self, x):
        return self.b.concat([x, *(self.partner(x) for _ in range(self.pick(1, 2)))], self.axis(x))

    def pad(self, x):
        axes = self.pick(range(2, x.rank), range(1, x.rank - 1), [self.axis(x)])
        before, after = ([self.pick(0, 1, 2) * (axis in axes) for axis in range(x.rank)] for _ in "ab")
        mode = self.pick("constant", "constant", "constant", "edge", "wrap")
        return self.b.pad(x, before, after, mode=mode, fill=self.pick(0, 0, 0, 0.7))

    def gather(self, x):
        axis = self.axis(x)
        match self.pick("take", "take", "elements", "nd"):
            case "take":
                return self.b.gather(x, self.numbers.integers(-1, 1, self.pick((3,), (2, 2), ())), axis)
            case "elements":
                return self.b.gather_elements(x, self.b.full(x.shape, -1), axis)
        return self.b.gather_nd(x, self.b.constant([[0], [-1]]))

    def resize(self, x, linear=None):
        samplings = []
        for axis in self.random.sample(range(x.rank), min(self.pick(1, 2), x.rank)):
            length = x.shape[axis]
            size = self.pick(2 * length, 3, length + 1)
            samplings.append(Sampling(axis, size, 2 * length, self.pick(0, length, length - size), 2 * size))
        return self.b.resample(x, samplings, linear=self.chance() if linear is None else linear)

    MOVES = (transpose, transpose, reshape, reshape, shuffle, slice, expand, concat, pad, pad, gather)


class FloatMaker(Maker):
    """Its steps are continuous, so that differences in rounding stay small, or else start from an exact input."""

    def __init__(self, seed):
        super().__init__(seed)
        self.pool.append(self.input(self.shape()))
        self.start, self.depth = self.pool[0], 0

    def affine(self, x):
        function, c = self.pick("add", "sub", "mul", "mul", "div"), self.constant(x)
        return self.b.map(function, c, x) if function != "div" and self.chance(0.3) else self.b.map(function, x, c)

    def activation(self, x):
        b = self.b
        return self.pick(
            lambda: b.relu(x),
            lambda: b.relu(x),
            lambda: b.clip(x, self.pick(-1, 0), self.pick(0.5, 6)),
            lambda: x * b.clip(x + 3, 0, 6) / 6,
            lambda: b.hard_swish(x),
            lambda: b.leaky_relu(x, self.constant(x)),
            lambda: x * b.map("sigmoid", x),
            lambda: b.map("tanh", x) ** self.pick(1, 2, 3),
            lambda: (abs(x) + 1) ** self.pick(0.5, -0.5, -1),
            lambda: x * (b.map("erf", x / self.pick(math.sqrt(2), 1.4)) + self.pick(1, 1, 2)) * 0.5,
            lambda: 0.5 * x * (1 + b.map("tanh", 0.7978845608 * (x + self.pick(0.044715, 0.05) * x**3))),
            lambda: -x,
            lambda: x + 0,
            lambda: b.require(x, b.map("equal", x, x), "not a number"),
            lambda: b.cast(b.cast(x, "float64") * 0.3, "float32"),
        )()

    def unrelated(self, dim):
        """A size for another input, of which only a run can tell how it broadcasts with `dim`."""
        if isinstance(dim, int) and self.chance(0.9):
            return dim
        self.sizes[name := f"s{len(self.sizes)}"] = self.pick(1, self.size(dim))
        return name

    def binary(self, x):
        y = self.partner(x)
        if self.chance(0.3):
            y = self.b.mean(y, self.axis(x), keep=True)
        elif self.chance(0.3) and symbols(*x.shape) <= symbols(*self.start.shape) and not self.depth:
            y = self.input([self.unrelated(dim) for dim in x.shape[self.pick(0, 0, 1) :]])
        function = self.pick("add", "add", "sub", "mul", "max")
        return self.b.map(function, *self.random.sample([x, self.b.map("tanh", y) if function == "mul" else y], 2))

    def convolution(self, x):
        def layer(image):
            windows, transposed = self.windows(image.shape[1:-1]), self.chance(0.25)
            weights, groups = self.filter(image, windows)
            fed = self.chance(0.1) and not self.depth
            weights = self.input(weights.shape) * 0.2 if fed else self.b.constant(weights)
            if not transposed:
                return self.b.convolve(image, weights, windows, groups=groups)
            crops = [self.pick((0, 0), (w.span // 2, (w.span - 1) // 2), (-1, 0), (w.span - 1, -4)) for w in windows]
            windows = [Window(w.size, w.stride, w.dilation, *crop) for w, crop in zip(windows, crops, strict=True)]
            return self.b.convolve_transposed(image, weights, windows, groups=groups)

        return self.on_image(x, layer)

    def dealt_convolution(self, x):
        """TensorFlow's spelling of dilation, or something that only looks like it."""
        if x.rank != 4 or not known(x.shape[1:]):
            return None
        (batch, height, width, channels), rates = x.shape, (self.pick(1, 2), self.pick(2, 3))
        x = self.b.pad(x, [0] * 4, [0, -height % rates[0], -width % rates[1], 0])
        rows, columns = x.shape[1] // rates[0], x.shape[2] // rates[1]
        x = self.b.reshape(x, [batch, rows, rates[0], columns, rates[1], channels])
        order = self.pick([2, 4, 0, 1, 3, 5], [2, 4, 0, 1, 3, 5], [4, 2, 0, 1, 3, 5], [0, 2, 4, 1, 3, 5])
        x = self.b.reshape(self.b.transpose(x, order), [batch * product(rates), rows, columns, channels])
        windows = [Window(2, 1, self.pick(1, 2), 1, self.pick(1, 2)) for _ in rates]
        weights, groups = self.filter(x, windows)
        return self.b.convolve(x, self.b.constant(weights), windows, groups=groups)

    def pool_(self, x):
        def layer(image):
            windows = self.windows(image.shape[1:-1], dilate=False)
            return self.b.pool("max", image, windows) if self.chance() else self.b.average_pool(image, windows)

        return self.on_image(x, layer)

    def product(self, x):
        b, depth = self.b, x.shape[-1]
        if x.rank > 1 and self.chance(0.2):
            return b.map("tanh", x) @ b.map("tanh", b.move_axis(self.partner(x), -1, -2)) * 0.2
        if x.rank > 1 and isinstance(x.shape[-2], int) and self.chance(0.2):
            return b.matmul(self.noise(4, x.shape[-2]) / math.sqrt(x.shape[-2]), x)
        if not isinstance(depth, int):
            return None
        weights = self.noise(depth, self.pick(1, 4, 9)) / math.sqrt(depth)
        if self.chance(0.7):
            return x @ weights
        axis, block = self.pick((None, None), (0, None), (1, None), (1, 2))
        shape = (weights.shape[1], -(-depth // 2)) if block else () if axis is None else weights.T.shape[axis]
        q = Quantization.of(self.numbers.uniform(0.02, 0.04, shape), 1, axis, block)
        return x @ b.transpose(b.constant(q.quantize(weights.T, np.dtype("int8")), quantization=q), (1, 0))

    def reduction(self, x):
        axes, keep = {self.axis(x), self.axis(x)}, self.chance(0.7)
        if self.chance(0.2):
            return self.b.cumulate(self.pick("add", "max"), x, self.axis(x)) * 0.5
        return self.b.mean(x, axes, keep=keep) if self.chance() else self.b.reduce("max", x, axes, keep=keep)

    def norm(self, x):
        b, axes, axis = self.b, {self.axis(x), x.rank - 1}, self.axis(x)
        match self.pick("softmax", "normalize", "spelled softmax", "spelled norm"):
            case "softmax":
                return b.softmax(x, axis)
            case "normalize":
                return b.normalize(x, self.pick(axes, axis), epsilon=0.5, centre=self.chance())
            case "spelled softmax":
                powers = b.map("exp", b.map("tanh", x) if self.chance() else x - b.reduce("max", x, axis, keep=True))
                return powers / (b.sum(powers, self.pick(axis, axes), keep=True) + self.pick(0, 0, 1))
        centred = x - b.mean(x, self.pick(axes, axes, axis), keep=True)
        deviation = b.map("sqrt", b.mean(self.pick(x, centred, centred) ** 2, axes, keep=True) + 0.5)
        y = self.pick(x, centred, centred)
        return y / deviation if self.chance() else y * (1 / deviation)

    def jump(self, _):
        """Whole steps, of which any rearranged rounding would now and then lose one."""
        b, x = self.b, self.start
        whole = b.map("round", x * 3) * 41
        return self.pick(
            lambda: b.map("floor", whole / 41),
            lambda: b.cast(b.cast((whole + 0.1) * 10 / 410, "int32"), "float32"),
            lambda: b.where(whole / 41 < 1, x, 2),
            lambda: b.cast(b.arg_reduce("max", self.transpose(x), self.axis(x), keep=True), "float32"),
            lambda: b.bitcast(b.bitcast(self.transpose(x) / 3, "int32") & -4096, "float32"),
            lambda: self.suppressed(b.reshape(whole / 41, [x.size, 1])),
            lambda: b.callback("numpy.tanh", [x * 1], [("float32", x.shape)])[0],
            lambda: b.top_k(x, 1, self.axis(x))[0],
            lambda: b.scatter_nd(x, b.constant([[0]]), x[:1] * 2, combine="add"),
            lambda: b.cast(b.cast(x, "float16") * 0.3 + 1, "float32"),
            lambda: b.dequantize(b.quantize(self.transpose(x) * 0.3 + 1, "int8", Quantization.of(0.05, -3))),
            lambda: b.pad(b.reshape(x, [x.size]), [0], b.dims(b.sum(b.cast(x > 9, "int64")) + 4, low=0)),
        )()

    def suppressed(self, column):
        boxes = column + np.array([0, 0, 2, 3], np.float32)
        return self.b.cast(self.b.suppress(boxes, self.b.constant(True), 0.3, 3), "float32")

    def inside(self, x):
        """A few steps in a subgraph, brought back to the shape of x."""
        outer = list(self.pool)
        self.pool.append(x)
        self.depth += 1
        y = self.grow(4)
        self.depth -= 1
        self.pool[:] = outer
        return y if y.shape == x.shape else x + self.b.mean(y)

    def control(self, x):
        b = self.b
        if self.depth > 1:
            return None
        if self.chance():
            condition = b.reshape(self.start, [self.start.size])[0] > 0
            return b.branch(condition, lambda: [self.inside(x)], lambda: [self.inside(-x)])[0]

        def body(i, carried):
            y = b.map("tanh", self.inside(carried + b.tensor(i, "float32")))
            return Step([y], [y * 2])

        return self.pick(*b.loop(body, [x], limit=2))

    STEPS = (*Maker.MOVES, Maker.resize, *[affine] * 7, *[activation] * 4, *[convolution] * 6, *[binary] * 3)
    STEPS += (dealt_convolution, pool_, pool_, product, product, product, reduction, norm, norm, jump, control)


class QuantizedMaker(Maker):
    """Every step ends in a Quantize, and has an exact integer form."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = np.dtype(self.pick("int8", "int8", "uint8", "int16"))
        self.pool.append(self.input(self.shape(), self.dtype, quantization=self.quantization()))

    def quantization(self):
        low, high = integer_range(self.dtype)
        zero_point = self.pick(0, (low + high) // 2 + 7, *([low] if self.dtype.itemsize == 1 else []))
        return Quantization.of(self.random.uniform(4, 8) / (high - low), zero_point)

    def quantized(self, y, like=None):
        if y is None:
            return None
        y = self.b.dequantize(y)
        y = self.pick(y, y, self.b.relu(y), self.b.clip(y, -1, 6))
        return self.b.quantize(y, self.dtype, like.quantization if like and self.chance() else self.quantization())

    def weights(self, real):
        axis = self.pick(None, real.ndim - 1)
        scale = self.numbers.uniform(0.005, 0.01, () if axis is None else real.shape[-1])
        q = Quantization.of(scale, self.pick(0, 3), axis)
        return self.b.constant(q.quantize(real, np.dtype("int8")), quantization=q)

    def biased(self, y, x, weights):
        q = Quantization.of(x.quantization.scale * weights.quantization.scale, 0, 0)
        real = self.noise(y.shape[-1])
        return y + self.pick(self.b.constant(q.quantize(real, np.dtype("int32")), quantization=q), real, 0)

    def move(self, x):
        return self.quantized(self.pick(*self.MOVES)(self, x), x)

    def convolution(self, x):
        def layer(image):
            windows = self.windows(image.shape[1:-1])
            real, groups = self.filter(image, windows)
            weights = self.weights(real)
            if self.chance(0.2):
                windows = [Window(w.size, w.stride, w.dilation) for w in windows]
                return self.biased(self.b.convolve_transposed(image, weights, windows, groups=groups), x, weights)
            return self.biased(self.b.convolve(image, weights, windows, groups=groups), x, weights)

        return self.quantized(self.on_image(self.b.dequantize(x), layer))

    def product(self, x):
        if x.rank > 1 and self.chance(0.3) and self.size(x.shape[-1]) < 20:
            return self.quantized(x @ self.b.move_axis(self.partner(x), -1, -2) * 0.1)
        if not isinstance(depth := x.shape[-1], int):
            return None
        weights = self.weights(self.noise(depth, self.pick(1, 5, 16)) / math.sqrt(depth))
        return self.quantized(self.biased(x @ weights, x, weights))

    def pool_(self, x):
        return self.quantized(FloatMaker.pool_(self, self.b.dequantize(x)), x)

    def reduction(self, x):
        axes = {self.axis(x), self.axis(x)}
        return self.quantized(self.pick(self.b.mean(x, axes), self.b.reduce("max", x, axes, keep=True)), x)

    def arithmetic(self, x):
        other = self.partner(x) if self.chance(0.7) else self.constant(x)
        return self.quantized(self.b.map(self.pick("add", "sub", "mul"), x, other) / self.pick(1, 3))

    def curve(self, x):
        if self.dtype.itemsize > 1:
            return self.quantized(self.b.hard_swish(x))
        return self.quantized(self.pick(self.b.map("tanh", x), x * self.b.map("sigmoid", x), self.b.elu(x)))

    def nearest(self, x):
        return self.quantized(self.resize(x, linear=False), x)

    STEPS = (move, move, move, convolution, convolution, product, pool_, reduction, arithmetic, curve, nearest)

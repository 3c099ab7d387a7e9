"""Every core operator, saved and then run by ONNX Runtime or LiteRT, and by strop."""

import numpy as np
import pytest

import strop
from strop.builder.control import Step
from strop.ops.elementwise import FUNCTIONS
from strop.ops.spatial import Sampling, Window
from tests.aot.graphs import searching
from tests.formats.saving.graphs import built, floats, integers
from tests.formats.saving.runtimes import check, in_peer

pytestmark = pytest.mark.parametrize("suffix", ["onnx", "tflite"])
DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "acosh", "pow"], (1, 3)),
    **dict.fromkeys(["asin", "acos", "atanh", "log1p", "tan"], (-0.99, 0.99)),
}
NO_INT64_IN_TFLITE = ("div", "floor_div", "rem", "pow", "and", "or", "xor", "shift_right")


@pytest.mark.parametrize(
    "dtype",
    ["float32", "int32", "bool", *(pytest.param(x, marks=pytest.mark.slow) for x in ("int8", "uint8", "int64"))],
)
def test_elementwise_functions(dtype, suffix, tmp_path):
    kind = dtype.rstrip("0123456789")
    names = [name for name, function in FUNCTIONS.items() if kind in function.accepts]
    lacking = NO_INT64_IN_TFLITE if (suffix, dtype) == ("tflite", "int64") else ()
    for name in names:
        if kind == "float":
            low, high = DOMAINS.get(name, (-4, 4))
            arrays = [floats(*shape, low=low, high=high) for shape in ((3, 8), (8,))]
            arrays[0][0, 0] = max(low, 1e-6)
        else:
            second = [1, 2, 3, 0 if "shift" in name or name == "pow" or kind == "bool" else -2]
            arrays = [integers(6, 4, dtype=dtype), np.array(second).astype(dtype)]
        arrays = arrays[: FUNCTIONS[name].arity]
        graph = built(lambda b, *x, name=name: b.map(name, *x), arrays)
        if name in lacking:
            with pytest.raises(strop.UnsupportedError, match=f"cannot hold .* with {dtype}"):
                strop.save(graph, tmp_path / f"{name}.{suffix}")
        else:
            check(graph, arrays, tmp_path / f"{name}.{suffix}")


def convolution(shape, outputs, *windows, groups=1, transposed=False):
    weights, bias = floats(*(w.size for w in windows), shape[-1] // groups, outputs), floats(outputs)

    def layer(b, x):
        method = b.convolve_transposed if transposed else b.convolve
        return b.relu(method(x, b.constant(weights), windows, groups=groups) + bias)

    return layer, [floats(*shape)], range(len(shape) - 1)


def resize(linear, place, axes=(1, 2)):
    def layer(b, x):
        return b.resample(x, [Sampling(axis, *place(x.shape[axis])) for axis in axes], linear=linear)

    return layer, [floats(2, 4, 5, 3)], (0, 1, 2)


def boxes(*shape):
    corner = floats(*shape, 2, low=0)
    return np.concatenate([corner, corner + floats(*shape, 2, low=0.5)], -1)


def growing(b, x):
    def step(i, items):
        return Step([b.concat([items, items[:1] * b.tensor(i, "float32")])], [items[0] + 1], go=b.sum(items) < 1e9)

    return b.loop(step, [x], limit=x.shape[1])


def nested(b, x, limit):
    def step(i, total):
        def inner(j, y):
            return Step([y + b.tensor(i * j + x.shape[0], "float32")])

        (total,) = b.branch(b.tensor(i % 2), lambda: b.loop(inner, [total], limit=i), lambda: [total])
        return Step([total], [total * x[0]])

    return b.loop(step, [x], limit=b.dims(limit)[0])


IMAGE, MATRIX, SIX = floats(2, 7, 6, 4), floats(5, 4), floats(2, 3, 2, 2, 3, 2)
PADDED, STRIDED = Window(3, 1, 1, 1, 1), Window(3, 2, 1, 1, 1)
BYTES, BYTE_WEIGHTS = integers(2, 5, 5, 3, low=0, high=255, dtype="uint8"), integers(3, 3, 3, 4, low=-127, high=127)
# A function of the builder and the inputs, the arrays to feed, and the axes of the first that may vary.
CASES = {
    "where": (lambda b, x, y: b.where(x < y, x, y[0]), [MATRIX, floats(4)], [0]),
    "where of bools": (lambda b, x: b.where(x < 0, x < -1, x < 1), [MATRIX], [0]),
    "require": (lambda b, x: b.require(x[0], x < 9, "too large"), [MATRIX], [0]),
    "casts": (lambda b, x: [b.cast(x * 99, t) for t in ("int8", "uint8", "int64", "bool", "float16")], [MATRIX], [0]),
    "wrapping": (lambda b, x: [b.cast(x * 99, "int8"), b.bitcast(b.cast(x, "int8"), "uint8")], [integers(9)], [0]),
    "bitcast": (lambda b, x: b.bitcast(x, "int32"), [MATRIX], [0]),
    "float16": (lambda b, x: b.relu(x * x - 1), [integers(9, dtype="float16")], [0]),
    "activations": (lambda b, x: [b.hard_swish(x * 3), b.elu(x), b.elu(x, 2), b.softplus(x)], [IMAGE], [0]),
    "slopes": (lambda b, x: [b.leaky_relu(x, 0.1), b.leaky_relu(x, MATRIX[0]), b.clip(x, -1, 0.5)], [IMAGE], [0]),
    "views": (lambda b, x: b.reshape(b.transpose(x, [2, 0, 3, 1]), [x.shape[0], -1, 2]), [IMAGE], [0, 1, 2]),
    "tile": (lambda b, x: b.tile(x, [2, 1, 3, 2]), [IMAGE], [0, 1]),
    "slices": (lambda b, x: [x[1:, ::2], x[:, ::-1], x[:, -2::-2], b.narrow(x, 1, 2, 3, 0), x[:, 9:]], [IMAGE], [1]),
    "slice from data": (lambda b, x, n: b.slice(x, 1, *b.dims(n)), [IMAGE, np.array([5, 0, -2])], [1]),
    "concat": (lambda b, x: [b.concat([x, -x], 1), b.concat([x < 0, x < 1])], [IMAGE], [0, 1]),
    **{
        f"pad {mode}": (lambda b, x, mode=mode: b.pad(x, [0, 2], [1, 3], mode=mode, fill=0.5), [MATRIX], [0])
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    "pad beyond the size": (lambda b, x: b.pad(x, [0, 9], [0, 5], mode="reflect"), [MATRIX], [0]),
    "pad to a multiple": (lambda b, x: b.pad(x, [0, 0], [-x.shape[0] % 4, 0]), [MATRIX], [0]),
    "high ranks": (lambda b, x: [x[:, 1:, ..., :1], b.pad(x, [1] * 6, [0] * 6), b.where(x < x[0], x, 0)], [SIX], [0]),
    "rank 8": (lambda b, x: b.transpose(b.reshape(x, [2] * 8), [7, 0, 5, 2, 3, 1, 6, 4]), [floats(256)], []),
    "gather": (lambda b, x, i: b.gather(x, i, 1), [IMAGE, integers(2, 3, low=-7, high=6)], [1]),
    "gather by bytes": (lambda b, x, i: b.gather(x, i), [MATRIX, np.array([-1, 3], "int8")], [0]),
    "gather elements": (lambda b, x, i: b.gather_elements(x, i, 1), [MATRIX, integers(4, 6, low=-4, high=3)], [0]),
    "gather nd": (lambda b, x, i: b.gather_nd(x, i), [IMAGE, integers(3, 2, low=-2, high=1, dtype="int32")], [0]),
    **{
        f"scatter {combine}": (
            lambda b, x, i, y, combine=combine: b.scatter_nd(x, i, y, combine=combine),
            [MATRIX, np.array([[1], [-1], [1 if combine else 0]]), floats(3, 4)],
            [0],
        )
        for combine in (None, "add", "mul", "min", "max")
    },
    "reductions": (lambda b, x: [b.reduce(c, x, [1, 3]) for c in ("add", "mul", "min", "max")], [IMAGE], [0, 1]),
    "of integers": (lambda b, x: [b.sum(x), b.reduce("min", x, 1), b.reduce("max", x > 5, 0)], [integers(3, 4)], []),
    "means": (lambda b, x: [b.mean(x, [1, 2]), b.mean(x, [2, 3], keep=True), b.mean(x)], [IMAGE], [0, 1]),
    **{
        f"extremes of {dtype}": (
            lambda b, x: [b.arg_reduce(c, x, 1, last=last) for c in ("min", "max") for last in (False, True)],
            [integers(4, 9, low=0, high=2, dtype=dtype)],
            [1],
        )
        for dtype in ("float32", "int64", "bool")
    },
    "running": (lambda b, x: [b.cumulate(c, x, 1) for c in ("add", "mul", "min", "max")], [IMAGE], [0, 1]),
    "softmax": (lambda b, x: [b.softmax(x), b.softmax(x, 1), b.log_softmax(x)], [IMAGE], [0, 1]),
    "norms": (lambda b, x: [b.normalize(x, a) * IMAGE[0, 0, 0] + 1 for a in (-1, 1, [1, 2], [2, 3])], [IMAGE], [0]),
    "rms norm": (lambda b, x: b.normalize(x, centre=False), [IMAGE], [0, 3]),
    "top k": (lambda b, x: [*b.top_k(x, 3, 1), *b.top_k(x, 2, largest=False)], [integers(4, 9, dtype="float32")], [0]),
    "suppress": (lambda b, x, y: b.suppress(x, y > -1, 0.2, 5), [boxes(2, 30), floats(2, 30)], []),
    "searching": (searching, [floats(3, 40), floats(40, 4)], []),
    "sizes": (
        lambda b, x: [b.tensor(x.shape), b.iota(x.size // 3), b.tensor((2 - x.size) // x.shape[0])],
        [IMAGE],
        [0, 1],
    ),
    "nonzero": (lambda b, x: b.nonzero(x > 0), [IMAGE], [0, 1]),
    "range": (lambda b, x: b.range(x[0], x[1]), [np.array([2, 9])], []),
    "unique": (lambda b, x: b.unique(x), [integers(12, 2, low=0, high=2, dtype="int32")], [0]),
    "dense": (lambda b, x: [b.relu(x @ MATRIX.T + MATRIX[:, 0]), x[0, 0] @ MATRIX.T + 2], [IMAGE], [0, 2]),
    "products": (lambda b, x, y: [x @ y, y @ b.move_axis(x, 2, 3)], [IMAGE, floats(7, 4, 4)], [0]),
    "product of rank 6": (lambda b, x: x @ b.move_axis(x[0], -1, -2), [SIX], [0]),
    "product of bytes": (lambda b, x: (b.cast(x, "int32") - 7) @ BYTE_WEIGHTS[0, 0], [BYTES], [0]),
    "convolution of bytes": (
        lambda b, x: b.convolve(b.cast(x, "int32") - 7, b.constant(BYTE_WEIGHTS, "int32"), [STRIDED] * 2),
        [BYTES],
        [0],
    ),
    "convolution": convolution((2, 7, 6, 4), 5, PADDED, STRIDED),
    "convolution, dilated": convolution((2, 7, 6, 4), 5, Window(2, 1, 3, 2, 0), Window(3, 1, 2, 2, 2)),
    "convolution, grouped": convolution((2, 7, 6, 4), 6, PADDED, PADDED, groups=2),
    "convolution, depthwise": convolution((2, 7, 6, 4), 8, STRIDED, STRIDED, groups=4),
    "convolution of a line": convolution((2, 9, 4), 5, STRIDED),
    "convolution of a volume": convolution((1, 4, 5, 3, 4), 6, PADDED, STRIDED, Window(2), groups=2),
    "convolution, same": (
        lambda b, x: b.convolve(x, b.constant(BYTE_WEIGHTS, "float32"), [Window(3, 2).same(n) for n in x.shape[1:3]]),
        [floats(1, 6, 7, 3)],
        [1, 2],
    ),
    "weights as input": (lambda b, x, w: b.convolve(x, w, [PADDED] * 2), [IMAGE, floats(3, 3, 4, 2)], [0]),
    "transposed": convolution((2, 4, 3, 4), 5, Window(4, 2, 1, 1, 1), Window(3, 2, 1, 0, 1), transposed=True),
    "transposed, cropped": convolution((2, 4, 3, 4), 5, Window(3, 2, 1, 1, 0), Window(2, 3, 1, 0, -2), transposed=True),
    "transposed, extended": convolution((2, 4, 3, 4), 5, Window(3, 2, 1, -1, -3), Window(2), transposed=True),
    "transposed, grouped": convolution((2, 5, 4), 6, Window(3, 2, 2, 1, 1), groups=2, transposed=True),
    **{
        f"pools {w}": (
            lambda b, x, w=w: [
                *(b.pool(combine, x, [w, w]) for combine in ("max", "add")),
                *(b.average_pool(x, [w, w], counted=c) for c in (None, [(w.before, w.after)] * 2, [(w.before, 0)] * 2)),
            ],
            [IMAGE],
            [0, 1],
        )
        for w in (Window(2, 2), PADDED, STRIDED, Window(2, 1, 2, 1, 1))
    },
    "pools of a line and a volume": (
        lambda b, x: [b.average_pool(y, [PADDED] * (y.rank - 2)) for y in (x[0, 0], x)],
        [SIX[0]],
        [],
    ),
    "pool of integers": (lambda b, x: b.pool("max", x, [STRIDED] * 2), [BYTES], [0]),
    "resize, half pixel": resize(True, lambda n: (2 * n, 2, -1, 4)),
    "resize, corners": resize(True, lambda n: (9, n - 1, 0, 8)),
    "resize, asymmetric": resize(True, lambda n: (3, n, 0, 3), (2, 3)),
    "resize, odd": resize(True, lambda n: (7, 2, 1, 3), (0, 1)),
    "resize, repeats": resize(False, lambda n: (3 * n, 1, 0, 3)),
    "resize, nearest": resize(False, lambda n: (7, 2 * n, n, 14)),
    "branch": (
        lambda b, x: b.branch(b.sum(x) < 1e3, lambda: [x[1:], x, b.tensor(1)], lambda: [x, -x, b.tensor(2)]),
        [MATRIX],
        [0],
    ),
    "loop that grows": (growing, [MATRIX], [0, 1]),
    "nested loops": (nested, [MATRIX, np.array(4)], [0]),
    "passing through": (lambda b, x: [x, x, x + 1, x + 1, b.constant(MATRIX)], [MATRIX], [0]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("sizes", ["varying", pytest.param("fixed", marks=pytest.mark.slow)])
def test_operator(name, sizes, suffix, tmp_path):
    function, arrays, varying = CASES[name]
    check(built(function, arrays, varying if sizes == "varying" else ()), arrays, tmp_path / f"model.{suffix}")


def test_random_numbers_come_from_the_runtime(suffix, tmp_path):
    graph = built(lambda b, x: [b.random_uniform(x.shape), b.random_normal(x.shape)], [floats(9000)], [0])
    strop.save(graph, path := tmp_path / f"random.{suffix}")
    uniform, normal = in_peer(path, [floats(9000)])
    assert uniform.min() >= 0 and uniform.max() < 1
    np.testing.assert_allclose(
        [uniform.mean(), uniform.var(), normal.mean(), normal.std()], [0.5, 1 / 12, 0, 1], 0, 0.1
    )

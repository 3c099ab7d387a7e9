"""Cases for ONNX's default domain. `n` is the scale: 1 for a realistic size."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operators.onnx_models import OnnxCase, node, nodes, type_number
from benchmarks.operators.operands import (
    Operand,
    between,
    boxes,
    distinct,
    fixed,
    flags,
    given,
    real,
    scores,
    weights,
    whole,
    words,
)

_UNARY = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu
    Dropout"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def cases(n: int) -> Iterator[OnnxCase]:
    groups = _elementwise, _reductions, _norms, _movement, _indexing, _selection, _products, _convolutions, _pools
    for group in (*groups, _sampling, _signals, _recurrent, _quantized, _creation, _control, _text):
        yield from group(n)


def _elementwise(n: int) -> Iterator[OnnxCase]:
    shape = (1, 128 * n, 768)
    x, positive, image = real(*shape), between(0.1, 4, *shape), real(1, 64, 56 * n, 56)
    yield from (node(name, x) for name in _UNARY.split())
    yield from (node(name, between(-0.99, 0.99, *shape)) for name in ("Acos", "Asin", "Atanh", "Tan"))
    yield from (node(name, between(1, 9, *shape)) for name in ("Acosh", "Log", "Sqrt"))
    yield from (node(name, real(*shape, dtype="float64")) for name in ("Exp", "Sigmoid", "Tanh", "Sin"))
    yield from (node(name, real(*shape, dtype="float16")) for name in ("Relu", "Sigmoid"))
    yield node("Gelu", x, approximate="tanh")
    yield node("Swish", x, opset=24)
    yield from (node(name, x, opset=9, alpha=0.5, beta=2.0) for name in ("Affine", "ScaledTanh"))
    yield from (node("Scale", x, opset=9, scale=1.5), node("ParametricSoftplus", x, opset=9, alpha=2.0, beta=0.5))
    yield node("ImageScaler", real(n, 3, 224, 224), opset=9, scale=0.5, bias=[1.0, 2.0, 3.0])
    yield node("Clip", x, 0.0, 6.0)
    yield node("PRelu", image, weights(64, 1, 1))
    for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Equal", "Less", "Greater"):
        yield node(name, x, positive)
        yield node(name, whole(-999, 999, *shape), whole(1, 99, *shape))
    yield from (node(name, x, x) for name in ("LessOrEqual", "GreaterOrEqual"))
    yield from (node(name, x, x, x) for name in ("Sum", "Mean"))
    yield from (node("Add", x, other) for other in (real(768), real(128 * n, 1), 1.5))
    yield from (node("Mul", image, real(64, 1, 1)), node("Mul", real(224 * n, 224, 3), real(3)))
    yield node("Sub", real(300 * n, 1, 2), real(1, 200, 2))
    yield node("Add", real(*shape, dtype="float16"), real(*shape, dtype="float16"))
    yield from (node("Pow", positive, power) for power in (2.0, 3.0, 0.5, -1.5, 2, x))
    yield from (
        node("Mod", whole(-999, 999, *shape, dtype=t), whole(1, 99, *shape, dtype=t)) for t in ("int32", "int64")
    )
    yield from (node("Mod", x, positive, fmod=1), node("Div", whole(0, 9999, *shape), 7))
    yield from (node(name, flags(*shape), flags(*shape)) for name in ("And", "Or", "Xor"))
    yield node("Not", flags(*shape))
    bits = whole(0, 30, *shape, dtype="uint32")
    yield from (node(f"Bitwise{name}", bits, bits) for name in ("And", "Or", "Xor"))
    yield from (node("BitwiseNot", bits), node("BitShift", bits, bits, direction="LEFT"))
    yield node("BitCast", x, opset=26, to=type_number("int32"))
    yield from (node("Where", flags(*shape), x, x), node("Where", flags(1, 1, 128, 128), real(n, 12, 128, 128), -1e9))
    for source, targets in {
        "float32": "float16 float64 int32 int64 uint8 bool",
        "int64": "float32 int32 bool",
        **dict.fromkeys(["float16", "float64", "uint8", "int32"], "float32"),
        "bool": "float32 int64",
    }.items():
        yield from (node("Cast", whole(0, 2, *shape, dtype=source), to=type_number(to)) for to in targets.split())
    yield node("CastLike", x, np.float16(0))


def _reductions(n: int) -> Iterator[OnnxCase]:
    rows, image = between(0.99, 1.01, 128 * n, 768), between(0.99, 1.01, 1, 64, 56 * n, 56)
    for name in _REDUCTIONS.split():
        yield from (node(f"Reduce{name}", rows, [axis]) for axis in (0, 1))
    for name in ("ReduceMean", "ReduceMax", "ReduceSum"):
        yield from (node(name, image, axes, tolerance=1e-3) for axes in ([1], [2, 3], [0, 1, 2, 3]))
        yield node(name, real(25000 * n, 4), [1])
        yield node(name, real(25000 * n, 3), [0], tolerance=1e-3)
    yield from (node(name, whole(0, 99, 128 * n, 768), [1]) for name in ("ReduceSum", "ReduceMax"))
    yield node("ReduceMax", flags(128 * n, 768, share=0.001), [1])
    for name in ("ArgMax", "ArgMin"):
        yield from (node(name, real(n, 50257), axis=1), node(name, real(1, 21, 128 * n, 128), axis=1))
    yield from (node("ArgMax", real(8400 * n, width), axis=1) for width in (2, 10, 80))
    yield node("ArgMax", whole(0, 9999, 64 * n, 77), axis=1, select_last_index=1)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield from (node(name, real(*shape)) for shape in ((12 * n, 128, 128), (n, 50257), (20000 * n, 2)))
        yield node(name, real(1, 21, 64 * n, 64), axis=1)
    yield from (node("CumSum", rows, axis) for axis in (0, 1))
    yield from (node("CumSum", whole(0, 2, 1, 50000 * n), 1), node("CumSum", rows, 1, exclusive=1, reverse=1))
    yield node("CumProd", rows, 1, opset=26)
    logits, labels = real(128 * n, 1000), whole(0, 1000, 128 * n)
    yield from (node(name, logits, labels) for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"))


def _norms(n: int) -> Iterator[OnnxCase]:
    x, image, channels = real(1, 128 * n, 768), real(1, 64, 56 * n, 56), fixed(between(0.5, 2, 64))
    yield node("BatchNormalization", image, *[channels] * 4)
    yield node("BatchNormalization", real(1000 * n, 64), *[channels] * 4)
    yield node("InstanceNormalization", image, channels, channels)
    yield node("GroupNormalization", image, channels, channels, num_groups=8)
    yield node("LayerNormalization", x, weights(768), weights(768))
    yield node("LayerNormalization", real(3136 * n, 32), weights(32), weights(32))
    yield node("RMSNormalization", x, weights(768), opset=23)
    yield node("SimplifiedLayerNormalization", x, weights(768), axis=-1, epsilon=1e-6)
    yield from (node("LpNormalization", x), node("LpNormalization", image, axis=1, p=1))
    yield from (node("MeanVarianceNormalization", image), node("LRN", image, size=5))


def _movement(n: int) -> Iterator[OnnxCase]:
    x, image, picture = real(1, 128 * n, 768), real(1, 64, 56 * n, 56), real(1, 3, 224 * n, 224)
    yield from (node("Reshape", x, [0, -1, 12, 64]), node("Flatten", image), node("Squeeze", x, [0]))
    yield from (node("Unsqueeze", x, [1]), node("Shape", x), node("Size", x))
    yield from (node("Transpose", source, perm=[0, 2, 3, 1]) for source in (image, picture))
    for source in (real(1, 56 * n, 56, 64), real(1, 224 * n, 224, 3), whole(0, 256, 1, 224 * n, 224, 3, dtype="uint8")):
        yield node("Transpose", source, perm=[0, 3, 1, 2])
    yield from (node("Transpose", real(1, 128 * n, 12, 64), perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
    yield from (node("Transpose", real(512 * n, 512, dtype=t)) for t in ("float32", "float16", "int8", "int64"))
    yield node("Transpose", real(1, 84, 8400 * n), perm=[0, 2, 1])
    yield from (node("Concat", image, image, axis=1), node("Concat", x, x, axis=2))
    yield node("Concat", *[real(8400 * n, 1)] * 4, axis=1)
    yield from (node("Split", source, outputs=2, axis=1, num_outputs=2) for source in (image, real(8400 * n, 4)))
    yield node("Split", x, [256] * 3, outputs=3, axis=2)
    yield from (node("Slice", image, [8], [40], [1]), node("Slice", x, [0], [384], [2]))
    yield from (node("Slice", picture, [0, 1], [9999] * 2, [2, 3], [2, 2]), node("Slice", x, [-1], [-999], [2], [-1]))
    yield node("DynamicSlice", x, given([5], "int64"), given([500], "int64"), [2], opset=9)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield node("Pad", image, [0, 0, 1, 1] * 2, mode=mode)
    yield node("Pad", real(1, 1, 160000 * n), [0, 0, 200] * 2, mode="reflect")
    yield node("Pad", real(1, 224 * n, 224, 3), [0] * 7 + [1])
    yield node("Crop", image, opset=9, border=[4] * 4)
    yield node("CenterCropPad", real(256 * n, 256, 3), [224 * n, 224], axes=[0, 1])
    yield from (node("Expand", real(*shape), [12, 128 * n, 128]) for shape in ((1, 1, 128), (1, 128 * n, 1)))
    yield from (node("Tile", real(128 * n, 64), repeats) for repeats in ([12, 1], [1, 12]))
    yield node("Tile", real(8400 * n, 2), [1, 2])
    yield from (node("DepthToSpace", image, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield node("DepthToSpace", real(1, 27, 64 * n, 64), blocksize=3, mode="CRD")
    yield from (node("SpaceToDepth", picture, blocksize=2), node("Trilu", real(n, 512, 512), upper=0))
    yield node("ReverseSequence", real(50, 8 * n, 256), whole(1, 51, 8 * n))
    yield node("Col2Im", real(1, 16 * 9, 32 * n * 32), [32 * n, 32], [3, 3], pads=[1] * 4)
    yield node("Col2Im", real(1, 16 * 9, 32 * n * 32), [64 * n, 64], [3, 3], pads=[1] * 4, strides=[2, 2])
    yield node("Col2Im", real(1, 1024, 100 * n), [1, 768 + 25600 * n], [1, 1024], strides=[1, 256])


def _indexing(n: int) -> Iterator[OnnxCase]:
    rows, places = real(128 * n, 768), whole(0, 768, 128 * n, 256)
    yield node("Gather", weights(8000, 384), whole(0, 8000, 1, 128 * n))
    yield from (node("Gather", rows, whole(0, 768, 256), axis=1), node("Gather", real(8400 * n, 4), 2, axis=1))
    yield from (node("Gather", real(50000, *row), whole(0, 50000, 20000 * n)) for row in ((), (4,)))
    yield node("GatherElements", rows, places, axis=1)
    yield node("GatherElements", real(1, 8400, 80), whole(0, 8400, 1, 300 * n, 80), axis=1)
    yield from (node("GatherND", real(64, 64, *row), whole(0, 64, 2000 * n, 2)) for row in ((), (64,)))
    yield node("GatherND", real(8, 512, 256), whole(0, 512, 8, 40 * n, 1), batch_dims=1)
    updates = real(128 * n, 256)
    yield node("Scatter", rows, places, updates, axis=1, opset=10)
    yield from (node("ScatterElements", rows, places, updates, axis=1, reduction=x) for x in ("none", "add", "max"))
    yield node("ScatterElements", real(1000, 64), whole(0, 1000, 2000 * n, 64), real(2000 * n, 64), reduction="add")
    yield node("ScatterND", real(1000 * n, 256), distinct(1000 * n, 200 * n, 1), real(200 * n, 256))
    yield node("ScatterND", real(256, 256), whole(0, 256, 20000 * n, 2), real(20000 * n), reduction="add")
    yield node("TensorScatter", real(1, 8, 256 * n, 64), real(1, 8, 1, 64), given([17], "int64"), opset=24)
    yield from (node("OneHot", whole(0, depth, 100_000 * n // depth), depth, [0.0, 1.0]) for depth in (10, 1000))


def _selection(n: int) -> Iterator[OnnxCase]:
    yield from (node("TopK", real(1, 50000 * n), [count], outputs=2) for count in (1, 50, 1000, 50000 * n))
    yield from (node("TopK", real(1000 * n, width), [count], outputs=2) for width, count in ((8, 2), (64, 6), (16, 16)))
    yield node("TopK", real(100 * n, 1000), [20], outputs=2, largest=0)
    yield node("TopK", real(1, 80, 1000 * n), [3], outputs=2, axis=1)
    yield node("TopK", whole(0, 999, 1, 50000 * n), [300], outputs=2)
    yield node("TopK", given(np.arange(50000 * n), "float32"), [100], outputs=2)
    for kinds in (100, 10**9):
        yield from (node("Unique", whole(0, kinds, 20000 * n), outputs=4, sorted=x) for x in (0, 1))
    yield from (node("Unique", real(20000 * n)), node("Unique", whole(0, 20, 2000 * n, 3), outputs=4, axis=0))
    yield from (
        node("NonZero", flags(*shape, share=x)) for shape in ((100_000 * n,), (256 * n, 256)) for x in (0.01, 0.5)
    )
    yield node("NonZero", whole(0, 2, 8, 100 * n, 64, dtype="float32"))
    yield node("Compress", real(100_000 * n), flags(100_000 * n))
    yield node("Compress", real(8400 * n, 84), flags(8400 * n, share=0.02), axis=0)
    for classes, count, share, limit in ((80, 8400, 2e-4, 100), (80, 1000, 0.05, 100), (1, 2000, 1, 1000)):
        found = scores(1, classes, count * n, share=share)
        yield node("NonMaxSuppression", boxes(1, count * n), found, [limit], [0.5], [0.25])
    yield node(
        "NonMaxSuppression", boxes(1, 5000 * n), scores(1, 4, 5000 * n, share=1), [20], [0.5], center_point_box=1
    )


def _products(n: int) -> Iterator[OnnxCase]:
    x, heads = real(1, 64 * n, 384), real(1, 6, 64 * n, 64)
    yield from (node("MatMul", x, weights(384, 384)), node("MatMul", real(1, 512), weights(512, 512 * n)))
    yield from (
        node("MatMul", real(12 * n, 64, 64), real(12 * n, 64, 64)),
        node("MatMul", real(1000 * n, 256), real(256)),
    )
    yield from (
        node("MatMul", real(5000 * n, 3, 3), real(5000 * n, 3, 1)),
        node("MatMul", real(1, 512), real(512, 512 * n)),
    )
    yield node("MatMul", weights(80, 201), real(1, 201, 300 * n))
    yield from (
        node("MatMul", whole(0, 9, 32 * n, 128, dtype=t), whole(0, 9, 128, 128, dtype=t)) for t in ("float64", "int32")
    )
    yield node("Gemm", real(n, 1024), weights(1000, 1024), weights(1000), transB=1)
    yield node("Gemm", real(256, 64 * n), real(256, 256), transA=1, alpha=0.5)
    yield node("Gemm", real(1, 384), real(1000 * n, 384), transB=1)
    yield node("Einsum", heads, real(1, 6, 128, 64), equation="bhqd,bhkd->bhqk")
    yield node("Einsum", real(1, 100, 64), real(1, 64, 32 * n, 32), equation="bqc,bchw->bqhw")
    yield from (
        node("Einsum", real(512 * n), real(64), equation="i,j->ij"),
        node("Einsum", x, x, equation="bij,bij->bi"),
    )
    yield from (node("Det", real(count * n, size, size), tolerance=1e-3) for count, size in ((1000, 3), (10, 16)))
    yield from (node("Attention", heads, heads, heads, opset=23, is_causal=x) for x in (0, 1))
    yield node("Attention", real(1, 8, 1, 64), *[real(1, 2, 512 * n, 64)] * 2, opset=23)
    angles = weights(2048, 32), weights(2048, 32), whole(0, 2048, 1, 64 * n)
    yield from (node("RotaryEmbedding", heads, *angles, opset=23, interleaved=x) for x in (0, 1))


def _convolutions(n: int) -> Iterator[OnnxCase]:
    image, sound, same = real(1, 32, 28 * n, 28), real(1, 64, 200 * n), {"pads": [1] * 4}
    yield from (
        node("Conv", image, weights(32, 32, 3, 3), weights(32), **same),
        node("Conv", image, weights(96, 32, 1, 1)),
    )
    yield node("Conv", real(1, 3, 112 * n, 112), weights(32, 3, 7, 7), strides=[2, 2], pads=[3] * 4)
    yield node("Conv", real(1, 3, 64 * n, 224), weights(192, 3, 16, 16), strides=[16, 16])
    yield from (
        node("Conv", real(1, 96, 28 * n, 28), weights(96, 1, k, k), group=96, pads=[k // 2] * 4) for k in (3, 7)
    )
    yield node("Conv", image, weights(32, 4, 3, 3), group=8, **same)
    yield node("Conv", image, weights(32, 32, 3, 3), dilations=[4, 4], pads=[4] * 4)
    yield from (node("Conv", real(1, c, 128 * n, 128), weights(c, 1, 5, 5), group=c, pads=[2] * 4) for c in (1, 3))
    yield node("Conv", image, weights(1, 32, 3, 3), **same)
    yield from (node("Conv", sound, weights(64, 64, 7), pads=[3, 3]), node("Conv", sound, weights(64, 1, 31), group=64))
    yield node("Conv", real(1, 1, 8000 * n), weights(128, 1, 10), weights(128), strides=[5])
    yield node("Conv", real(1, 1, 8000 * n), weights(1, 1, 129))
    yield node("Conv", real(1, 16, 4 * n, 16, 16), weights(16, 16, 3, 3, 3), pads=[1] * 6)
    yield node("ConvTranspose", image, weights(32, 16, 2, 2), strides=[2, 2])
    yield from (node("ConvTranspose", image, weights(32, c, 4, 4), strides=[2, 2], **same) for c in (3, 16))
    yield node("ConvTranspose", image, weights(32, 16, 3, 3), strides=[2, 2], output_padding=[1, 1], **same)
    yield node("ConvTranspose", image, weights(32, 1, 4, 4), strides=[2, 2], group=32, **same)
    yield node("ConvTranspose", real(1, 21, 8 * n, 8), weights(21, 21, 16, 16), strides=[8, 8])
    for size, stride in ((8, 4), (10, 5), (16, 8), (11, 5), (20, 10)):
        yield node("ConvTranspose", sound, weights(64, 32, size), weights(32), strides=[stride], pads=[stride // 2] * 2)
    yield node("ConvTranspose", real(1, 258, 50 * n), weights(258, 1, 1024), strides=[256])
    yield node("ConvTranspose", real(1, 1, 1, 2), weights(1, 1, 1, 3), strides=[1, 500_000 * n])
    yield node(
        "DeformConv", image, weights(32, 32, 3, 3), real(1, 18, 28 * n, 28), None, real(1, 9, 28 * n, 28), **same
    )


def _pools(n: int) -> Iterator[OnnxCase]:
    image = real(1, 64, 56 * n, 56)
    for name in ("MaxPool", "AveragePool"):
        yield node(name, image, kernel_shape=[2, 2], strides=[2, 2])
        yield node(name, image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        yield node(name, real(1, 128, 20 * n, 20), kernel_shape=[5, 5], pads=[2] * 4)
        yield node(name, real(1, 128, 20 * n, 20), kernel_shape=[13, 13], pads=[6] * 4)
        for channels, size in ((1, 3), (1, 9), (3, 3), (1, 31)):
            yield node(name, real(1, channels, 128 * n, 256), kernel_shape=[size] * 2, pads=[size // 2] * 4)
        yield from (node(name, real(1, 3, 256 * n, 256), kernel_shape=[k, k], strides=[k, k]) for k in (2, 16))
        yield node(name, real(1, 128, 1000 * n), kernel_shape=[3], strides=[2], ceil_mode=1)
        yield node(name, real(1, 1, 16000 * n), kernel_shape=[400], strides=[160])
        yield node(name, real(1, 16, 8 * n, 32, 32), kernel_shape=[2] * 3, strides=[2] * 3)
    yield node("MaxPool", image, outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    yield node("MaxPool", whole(0, 256, *image.shape, dtype="uint8"), kernel_shape=[3, 3], strides=[2, 2])
    yield node("LpPool", image, kernel_shape=[3, 3], strides=[2, 2])
    for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield from (node(name, x, opset=18) for x in (image, real(n, 1280, 7, 7)))
    places = Operand((1, 64, 28 * n, 28), "int64", lambda rng: np.arange(64 * 28 * n * 28) * 4)
    yield node("MaxUnpool", real(*places.shape), places, kernel_shape=[2, 2], strides=[2, 2])


def _sampling(n: int) -> Iterator[OnnxCase]:
    image, picture, twice = real(1, 64, 28 * n, 28), real(1, 3, 240 * n, 320), [1.0, 1.0, 2.0, 2.0]
    yield node(
        "Resize", image, None, twice, mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"
    )
    yield from (node("Resize", image, None, twice, mode=mode) for mode in ("linear", "cubic"))
    yield node(
        "Resize", image, None, twice, mode="linear", coordinate_transformation_mode="align_corners", tolerance=1e-3
    )
    for how in ({"mode": "nearest"}, {"mode": "linear"}, {"mode": "cubic"}, {"mode": "linear", "antialias": 1}):
        yield node("Resize", picture, None, None, [1, 3, 128 * n, 128], **how, tolerance=1e-3)  # the peer rounds places
    yield node("Resize", real(1, 21, 16 * n, 16), None, [1.0, 1.0, 8.0, 8.0], mode="linear")
    yield node(
        "Resize", whole(0, 256, 1, 240 * n, 320, 3, dtype="uint8"), None, [1.0, 0.5, 0.5, 1.0], mode="linear", steps=1
    )
    yield from (node("Resize", real(1, 80, 200 * n), None, [1.0, 1.0, 4.0], mode=x) for x in ("nearest", "linear"))
    yield node("Resize", real(1, 8, 8 * n, 16, 16), None, [*twice, 2.0], mode="linear")
    yield node("Upsample", image, twice, opset=9)
    grid = between(-1.1, 1.1, 1, 32 * n, 64, 2)
    yield from (node("GridSample", real(1, 32, 64, 64), grid, mode=x) for x in ("linear", "nearest", "cubic"))
    yield from (
        node("GridSample", real(1, 3, 128, 128), grid, padding_mode=x) for x in ("zeros", "border", "reflection")
    )
    yield node("AffineGrid", real(1, 2, 3), [1, 3, 128 * n, 128])
    features, cells = real(1, 64, 40, 40), {"output_height": 7, "output_width": 7, "spatial_scale": 1 / 16}
    for samples in (0, 2):
        yield node("RoiAlign", features, boxes(30 * n), whole(0, 1, 30 * n), sampling_ratio=samples, **cells)
    regions = Operand((30 * n, 5), "float32", lambda rng: np.pad(boxes(30 * n).array(rng), [(0, 0), (1, 0)]))
    yield node("MaxRoiPool", features, regions, pooled_shape=[7, 7], spatial_scale=1 / 16)


def _signals(n: int) -> Iterator[OnnxCase]:
    close = {"tolerance": 5e-3}  # ONNX Runtime's own error, where a length is no power of two
    yield from (node("DFT", real(50 * n, size, 1), onesided=1, **close) for size in (400, 512))
    yield from (node("DFT", real(1, size, 1), onesided=1, **close) for size in (1600 * n, 1600 * n + 1, 4096 << n // 3))
    yield from (node("DFT", real(50 * n, 512, 2), inverse=1), node("DFT", real(n, 64, 64, 2), None, 1))
    for size in (400, 512):
        yield node("STFT", real(1, 16000 * n, 1), 160, weights(size), size, **close)
    yield from (node(f"{name}Window", given(400 * n, "int64")) for name in ("Hann", "Hamming", "Blackman"))
    yield node("MelWeightMatrix", given(80, "int64"), 512 * n, 16000, 0.0, 8000.0)


def _recurrent(n: int) -> Iterator[OnnxCase]:
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        for batch, size, ways in ((1, 128, 1), (8, 64, 2), (1, 16, 1)):
            cell = weights(ways, gates * size, size), weights(ways, gates * size, size), weights(ways, 2 * gates * size)
            direction = "bidirectional" if ways == 2 else "forward"
            yield node(name, real(30 * n, batch, size), *cell, outputs=2, hidden_size=size, direction=direction)


def _quantized(n: int) -> Iterator[OnnxCase]:
    x, rows, image = (
        real(128 * n, 768),
        whole(0, 256, 64 * n, 384, dtype="uint8"),
        whole(0, 256, 1, 32, 28 * n, 28, dtype="uint8"),
    )
    unsigned, signed, matrix = (0.02, np.uint8(128)), (0.001, np.int8(0)), fixed(whole(-64, 64, 384, 384, dtype="int8"))
    yield from (node("QuantizeLinear", x, *unsigned, steps=1), node("DynamicQuantizeLinear", x, outputs=3, steps=1))
    yield node("QuantizeLinear", x, fixed(between(0.01, 0.1, 768)), np.zeros(768, "int8"), steps=1)
    yield node("DequantizeLinear", whole(0, 256, *x.shape, dtype="uint8"), *unsigned)
    yield node("DequantizeLinear", whole(-99, 99, *x.shape, dtype="int8"), weights(128 * n, 24), block_size=32)
    yield node("MatMulInteger", rows, matrix, np.uint8(128))
    yield node("QLinearMatMul", rows, *unsigned, matrix, *signed, *unsigned, steps=1)
    yield node("ConvInteger", image, fixed(whole(0, 128, 32, 32, 3, 3, dtype="uint8")), np.uint8(128), pads=[1] * 4)
    for groups in (1, 32):
        filters = fixed(whole(-64, 64, 32, 32 // groups, 3, 3, dtype="int8"))
        yield node("QLinearConv", image, *unsigned, filters, *signed, *unsigned, group=groups, pads=[1] * 4, steps=1)


def _creation(n: int) -> Iterator[OnnxCase]:
    x = between(0, 1, 128 * n, 768)
    yield from (node("ConstantOfShape", given(x.shape, "int64")), node("EyeLike", real(256 * n, 256)))
    yield from (node("Range", given(0, t), given(10000 * n, t), given(1, t)) for t in ("int64", "float32"))
    yield from (node(name, shape=x.shape, random=True) for name in ("RandomNormal", "RandomUniform"))
    yield from (node(name, x, random=True) for name in ("RandomNormalLike", "RandomUniformLike", "Bernoulli"))
    yield node("Multinomial", real(4, 5000 * n), sample_size=2000, random=True)


def _control(n: int) -> Iterator[OnnxCase]:
    x, rows = real(128 * n, 768), real(100 * n, 256)
    branches = "then_branch = a () => (p) { p = Relu(x1) }, else_branch = b () => (q) { q = Neg(x1) }"
    yield nodes("If", f"y = If(x0) <{branches}>", given(True, "bool"), x)
    step = "g (int64 i, bool go, float[256] h) => (bool on, new, out) { on = Identity(go) new = Tanh(h) out = Neg(h) }"
    yield nodes("Loop", f"last, y = Loop(x0, x1, x2) <body = {step}>", given(100 * n, "int64"), True, real(256))
    step = "g (float[256] h, float[256] row) => (new, out) { new = Add(h, row) out = Neg(new) }"
    yield nodes("Scan", f"last, y = Scan(x0, x1) <num_scan_inputs = 1, body = {step}>", real(256), rows)
    joined = "y = ConcatFromSequence <axis = 0> (s)"
    yield nodes("SplitToSequence ConcatFromSequence", f"s = SplitToSequence(x0) {joined}", rows)
    yield nodes(
        "SequenceConstruct SequenceAt", "s = SequenceConstruct(x0, x1) y = SequenceAt(s, x2)", x, x, given(1, "int64")
    )
    yield nodes("SequenceInsert SequenceEmpty", f"e = SequenceEmpty() s = SequenceInsert(e, x0) {joined}", x)
    yield nodes("SequenceErase", f"all = SequenceConstruct(x0, x1) s = SequenceErase(all) {joined}", x, x)
    yield nodes("SequenceLength", "s = SplitToSequence(x0) y = SequenceLength(s)", rows)
    mapped = "s = SequenceMap(all) <body = g (float[?, ?] p) => (float[?, ?] q) { q = Relu(p) }>"
    yield nodes("SequenceMap", f"all = SequenceConstruct(x0, x1) {mapped} {joined}", x, x)
    yield nodes("Optional OptionalGetElement", "o = Optional(x0) y = OptionalGetElement(o)", x)
    yield nodes("OptionalHasElement", "o = Optional(x0) y = OptionalHasElement(o)", x)


def _text(n: int) -> Iterator[OnnxCase]:
    text = words(5000, 1000 * n)
    yield from (node(name, text, text) for name in ("StringConcat", "Equal"))
    yield from (node("StringSplit", text, outputs=2, delimiter="r"), node("RegexFullMatch", text, pattern=r"\w+7"))
    yield node("StringNormalizer", text, stopwords=["word1"], is_case_sensitive=1, locale="C")
    yield from (node("Unique", text), node("Gather", text, whole(0, 1000, 1000 * n)))
    yield node("Cast", whole(0, 9999, 1000 * n), to=type_number("object"))
    grams = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "ngram_counts": [0, 1000]}
    pool = [*range(1000), *(token for pair in range(1000) for token in divmod(pair, 40))]
    grams["ngram_indexes"] = list(range(2000))
    yield node("TfIdfVectorizer", whole(0, 100, 10 * n, 100), pool_int64s=pool, **grams)
    yield node("TfIdfVectorizer", words(100, 10 * n, 100), pool_strings=[f"word{i}" for i in pool], **grams)

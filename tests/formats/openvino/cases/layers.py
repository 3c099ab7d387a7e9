import numpy as np

from tests.formats.openvino.nets import Const, bools, floats
from tests.formats.openvino.oracle import case

X, IMAGE = floats(2, 3, 4), floats(2, 4, 7, 6)
STEPS = {"strides": [2, 1], "dilations": [1, 2], "pads_begin": [1, 0], "pads_end": [0, 2]}
POOL = {"kernel": [3, 2], "strides": [2, 2], "pads_begin": [1, 0], "pads_end": [1, 1]}
PADDINGS = ("explicit", "valid", "same_upper", "same_lower")
RUNNING = (np.arange(9)[:, None] < [9, 5]).astype(np.float32)
QKV = floats(2, 2, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 8)
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMin", "ReduceMax", "ReduceL1-4", "ReduceL2-4")


def weights(*shape):
    return Const(floats(*shape, low=-0.5, high=0.5))


def _recurrent(kind, gates, *, extra=0, **attributes):
    count = 1 + (kind == "LSTM")
    attributes |= {"hidden_size": 4}
    cell = weights(gates * 4, 3), weights(gates * 4, 4), weights((gates + extra) * 4)
    yield case(f"{kind}Cell-4", floats(2, 3), *floats(count, 2, 4), *cell, outputs=count, **attributes)
    for direction, ways, lengths in [
        ("forward", 1, [5, 5]),
        ("reverse", 1, [5, 5]),
        ("bidirectional", 2, np.array([5, 3])),
    ]:
        stacked = (weights(ways, *w.array.shape) for w in cell)
        operands = floats(2, 5, 3), *floats(count, 2, ways, 4), lengths, *stacked
        yield case(f"{kind}Sequence-5", *operands, direction=direction, outputs=1 + count, **attributes)


CASES = [
    *(case(name, X, [0, -1], keep_dims=i % 2 == 0) for i, name in enumerate(_REDUCTIONS)),
    *(case(name, bools(4, 2), [1]) for name in ("ReduceLogicalAnd", "ReduceLogicalOr")),
    case("CumSum-3", X, 0),
    case("CumSum-3", X, -1, exclusive=True, reverse=True),
    case("SoftMax", X, axis=1),
    case("SoftMax-8", X, axis=-1),
    case("LogSoftmax-5", X, axis=1),
    *(case("MVN-2", IMAGE, eps=0.1, across_channels=on, normalize_variance=True) for on in (True, False)),
    *(
        case("MVN-6", X, [-1], eps=0.1, eps_mode=f"{side}_sqrt", normalize_variance=True)
        for side in ("inside", "outside")
    ),
    case("MVN-6", X, [1, 2], eps=0.1, eps_mode="inside_sqrt", normalize_variance=False),
    *(case("NormalizeL2", IMAGE, [1], eps=3.0, eps_mode=mode) for mode in ("add", "max")),
    case("GRN", IMAGE, bias=0.3),
    case("GroupNormalization-12", IMAGE, weights(4), weights(4), num_groups=2, epsilon=0.01),
    case("BatchNormInference-5", IMAGE, weights(4), weights(4), weights(4), [1.0, 2.0, 3.0, 0.5], epsilon=0.01),
    case("BatchNormInference", weights(4), weights(4), IMAGE, weights(4), [1.0, 2.0, 3.0, 0.5], epsilon=0.01),
    *(case("LRN", IMAGE, axes, alpha=0.4, beta=0.75, bias=2, size=3) for axes in ([1], [2, 3])),
    case("MatMul", X, weights(5, 4), transpose_b=True),
    case("MatMul", X, floats(3), transpose_a=True, transpose_b=True),
    case("Einsum-7", X, floats(2, 5, 4), equation="bij,bkj->bik"),
    case("ScaledDotProductAttention-13", *QKV, causal=False),
    case("ScaledDotProductAttention-13", QKV[1], *QKV[1:], causal=True),
    case("ScaledDotProductAttention-13", *QKV, floats(2, 1, 3, 5), 0.2, causal=False),
    case("ScaledDotProductAttention-13", *QKV, bools(2, 1, 3, 5) | (np.arange(5) == 0), causal=False),
    case("ScaledDotProductAttention-13", *QKV, floats(2, 1, 3, 5), 0.2, floats(1, 2, 1, 1), causal=False),
    *(case("Convolution", IMAGE, weights(5, 4, 2, 3), auto_pad=mode, **STEPS) for mode in PADDINGS),
    case("Convolution", X, floats(2, 3, 2), strides=[1], dilations=[1], pads_begin=[1], pads_end=[0]),
    case("GroupConvolution", IMAGE, weights(2, 3, 2, 3, 3), **STEPS),
    *(
        case("ConvolutionBackpropData", IMAGE, weights(4, 3, 3, 2), *size, auto_pad=mode, **STEPS)
        for mode in PADDINGS
        for size in ([], [[14, 7]])
    ),
    case("GroupConvolutionBackpropData", IMAGE, weights(2, 2, 3, 3, 3), output_padding=[1, 0], **STEPS),
    *(
        case(
            "DeformableConvolution-8",
            *(IMAGE, floats(2, 16, 4, 6), weights(6, 2, 2, 2), floats(2, 8, 4, 6)),
            **STEPS | {"group": 2, "deformable_group": 2, "bilinear_interpolation_pad": fading},
        )
        for fading in (True, False)
    ),
    case(
        "Col2Im-15",
        floats(2, 8, 9),
        [4, 4],
        [2, 2],
        strides=[1, 1],
        dilations=[1, 1],
        pads_begin=[0, 0],
        pads_end=[0, 0],
    ),
    *(
        case("ExtractImagePatches-3", IMAGE, sizes=[2, 3], strides=[2, 1], rates=[1, 2], auto_pad=m)
        for m in PADDINGS[1:]
    ),
    *(case("MaxPool", IMAGE, auto_pad=mode, rounding_type="floor", **POOL) for mode in PADDINGS),
    case("MaxPool", floats(1, 2, 8, 7), auto_pad="valid", rounding_type="ceil", **POOL),
    *(case("MaxPool-8", IMAGE, dilations=[1, 2], axis=axis, outputs=2, **POOL) for axis in (0, 2)),
    case("MaxPool-14", IMAGE, dilations=[1, 1], rounding_type="ceil_torch", outputs=2, **POOL),
    *(
        case("AvgPool-14", floats(1, 2, 8, 7), rounding_type=rounding, **POOL, **{"exclude-pad": excluded})
        for rounding in ("floor", "ceil", "ceil_torch")
        for excluded in (True, False)
    ),
    case("AvgPool", IMAGE, auto_pad="same_upper", **POOL, **{"exclude-pad": False}),
    case("AvgPool-16", IMAGE, dilations=[2, 1], **POOL, **{"exclude-pad": True}),
    *(case("AdaptiveAvgPool-8", IMAGE, size) for size in ([1, 1], [7, 2], [3, 4])),
    case("AdaptiveMaxPool-8", IMAGE, Const(np.int32([3, 4])), index_element_type="i32", outputs=2),
    *_recurrent("RNN", 1, activations="tanh"),
    *_recurrent("GRU", 3, activations="sigmoid,tanh"),
    *_recurrent("GRU", 3, extra=1, linear_before_reset=True, activations="sigmoid,tanh"),
    *_recurrent("LSTM", 4, activations="sigmoid,tanh,tanh"),
    next(_recurrent("LSTM", 4, activations="sigmoid,relu,tanh", clip=0.7)),
    next(_recurrent("GRU", 3, activations="sigmoid,relu", clip=0.7)),
    *(case(name, floats(2, 5, 6, 2), [2, 1]) for name in ("DFT-7", "IDFT-7", "IRDFT-9")),
    *(case(name, floats(2, 5, 6, 2), [1, -1], [4, 9]) for name in ("DFT-7", "IRDFT-9")),
    case("RDFT-9", X, [1, 2]),
    case("RDFT-9", X, [2, 1], [3, 2]),  # a larger size crashes the CPU plugin
    *(case("STFT-15", floats(2, 30), floats(5), 8, 3, transpose_frames=on) for on in (True, False)),
    case("ISTFT-16", floats(2, 5, 6, 2), floats(8, low=0.5), 8, 3, center=False, normalized=False),
    case("ISTFT-16", floats(5, 6, 2), floats(6, low=0.5), 8, 2, 15, center=True, normalized=True),
    *(case("CTCGreedyDecoder", floats(9, 2, 3), RUNNING, ctc_merge_repeated=on) for on in (True, False)),
    case(
        "CTCGreedyDecoderSeqLen-6",
        floats(2, 9, 3),
        np.array([9, 5], np.int32),
        Const(np.int32(0)),
        merge_repeated=True,
        outputs=2,
    ),
    case("GatherTree", np.abs(floats(5, 2, 3) * 4).round(), floats(5, 2, 3, low=0).round(), [5.0, 3.0], 4.0),
]

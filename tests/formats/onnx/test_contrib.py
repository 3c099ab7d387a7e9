"""ONNX Runtime's smaller operators and bitsandbytes' weights, against ONNX Runtime."""

import numpy as np
import pytest

import strop
from tests.formats.onnx.helpers import (
    Fixed,
    Varying,
    assert_as_onnxruntime,
    assert_close,
    case,
    floats,
    ints,
    one_node,
    oracle,
    real,
    run,
    whole,
)

IMAGE = Varying(real(2, 3, 6, 7), (0, 2))
BOXES = np.float32([[0.1, 0.2, 0.7, 0.9], [0.9, -0.3, 0.2, 1.4], [0, 0, 1, 1]])


def microsoft(op, *operands, **attributes):
    return case(f"com.microsoft.{op}", *operands, **attributes)


def bitsandbytes(rows, depth, block, kind):
    codes, scales = whole(0, 256, -(-rows * depth // 2), dtype=np.uint8), abs(real(-(-rows * depth // block))) / 4
    x = Varying(real(2, 7, depth), (0, 1))
    attributes = {"N": rows, "K": depth, "block_size": block, "quant_type": kind}
    return one_node("com.microsoft.MatMulBnb4", x, Fixed(codes), Fixed(scales), **attributes)


def embedding(segments):
    shapes = [(9, 16), (7, 16), (2, 16) if segments else None, (16,), (16,)]
    stored = [shape and Fixed(whole(0, 256, *shape, dtype=np.uint8)) for shape in shapes]
    scales = [shape and Fixed(np.float32(0.01 * i)) for i, shape in enumerate(shapes, 1)]
    zeros = [shape and Fixed(np.uint8(100 + i)) for i, shape in enumerate(shapes)]
    tokens, kinds = whole(0, 9, 2, 5, dtype=np.int32), whole(0, 2, 2, 5, dtype=np.int32)
    mask = np.int32([[1, 1, 1, 0, 0], [1] * 5]) if segments else None
    inputs = [tokens, kinds if segments else None, *stored, mask, *scales, *zeros]
    return microsoft("QEmbedLayerNormalization", *inputs, outputs=2, epsilon=1e-5)


CASES = [
    pytest.param(*bitsandbytes(40, 128, 64, 1), id="NF4"),
    pytest.param(*bitsandbytes(17, 32, 16, 0), id="FP4"),
    pytest.param(*bitsandbytes(9, 48, 32, 1), id="blocks that cross rows"),
    pytest.param(*bitsandbytes(3, 5, 16, 0), id="one partial block"),
    embedding(True),
    embedding(False),
    microsoft(
        "NhwcMaxPool", whole(0, 255, 2, 7, 6, 3, dtype=np.uint8), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1
    ),
    microsoft("TransposeMatMul", real(4, 2), real(5, 4), transA=1, transB=1, alpha=0.5),
    microsoft("ExpandDims", IMAGE, Fixed(np.int32(-2))),
    microsoft("Range", np.int32(2), np.int32(7)),
    microsoft("Pad", IMAGE, Fixed(ints(0, 0, 1, 2, 0, 1, 0, -1)), Fixed(floats(3))),
    microsoft("Unique", floats(2, 1, 1, 3, 2), outputs=3),
    microsoft("UnfoldTensor", IMAGE, dim=2, size=3, step=2),
    microsoft("ConvTransposeWithDynamicPads", IMAGE, Fixed(real(3, 2, 3, 3)), Fixed(ints(1, 0, 1, 2)), strides=[2, 2]),
    microsoft("CropAndResize", IMAGE, BOXES, np.int32([1, 0, 1]), np.int32([4, 3]), extrapolation_value=2.0),
    microsoft("CropAndResize", IMAGE, BOXES, np.int32([1, 0, 1]), Fixed(np.int32([1, 4])), mode="nearest"),
    microsoft("Inverse", Varying(real(3, 4, 4) + 2 * np.eye(4, dtype=np.float32)[::-1])),
    case("Crop", IMAGE, opset=9, border=[1, 2, 3, 1]),
    case("Crop", IMAGE, opset=9, border=[1, 2, 0, 0], scale=[2, 3]),
    case("Scale", IMAGE, opset=9, scale=1.5),
    case("ParametricSoftplus", IMAGE, opset=9, alpha=2.0, beta=0.5),
]


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_as_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend)


@pytest.mark.parametrize("target", ["portable-neon", "portable-avx512"])
def test_a_code_book_on_other_targets(target, monkeypatch):
    monkeypatch.setenv("STROP_TARGET", target)
    model, feeds = bitsandbytes(70, 128, 64, 1)
    assert_close(run(model, feeds, "native"), oracle(model, feeds))


def test_a_code_book_for_few_rows_and_for_many():
    model, _ = bitsandbytes(150, 256, 64, 1)
    session = strop.Session(model, threads=2)
    for feeds in ({"in0": real(1, rows, 256)} for rows in (1, 5, 6, 200)):
        assert_close(session.run(feeds).values(), oracle(model, feeds))


def test_weights_with_a_code_book_stay_four_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path))
    strop.Session(bitsandbytes(512, 2048, 64, 1)[0])
    assert 4 < 8 * sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file()) / (512 * 2048) < 6


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_code_book_is_saved_as_floats(suffix, tmp_path):
    model, feeds = bitsandbytes(40, 128, 64, 1)
    strop.save(strop.load(model, shapes={"in0": feeds["in0"].shape}), tmp_path / f"saved{suffix}")
    assert_close(run(tmp_path / f"saved{suffix}", feeds, "reference"), oracle(model, feeds))

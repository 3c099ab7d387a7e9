"""Weights in blocks, as ONNX Runtime's MatMulNBits and GatherBlockQuantized."""

import numpy as np

from strop.files.contents import hasher
from strop.formats.common.write.emitter import constant
from strop.formats.onnx.write.emitter import OnnxEmitter, handles
from strop.ir.graph import Value
from strop.ir.types import F32, TensorType
from strop.ops.blocks import N_BITS_FORMATS
from strop.ops.decoding import BlockMatMul, BlockRows

_INT8_ACTIVATIONS = 4  # an accuracy level


def _codes_and_scales(e: OnnxEmitter, format_: str, matrix: Value) -> tuple[Value, Value]:
    """A matrix is stored once, even if it is both a table and an output layer. Scales are widened as they load."""
    assert matrix.data is not None
    block, data = N_BITS_FORMATS[format_], np.ascontiguousarray(matrix.data)
    if (key := (format_, data.shape, hasher(data.data).digest())) not in e.block_matrices:
        blocks, width = data.reshape(len(data), -1, block.bytes), block.scale_dtype.itemsize
        scales = np.ascontiguousarray(blocks[..., :width]).view(block.scale_dtype)[..., 0]
        e.block_matrices[key] = blocks[..., width:], scales
    codes, scales = e.block_matrices[key]
    return constant(codes), e.cast(constant(scales), F32)


@handles(BlockMatMul)
def _product(e: OnnxEmitter, op: BlockMatMul, out: TensorType, x: Value, matrix: Value) -> Value:
    block, weights = N_BITS_FORMATS[op.format], _codes_and_scales(e, op.format, matrix)
    sizes = {
        "K": weights[0].shape[1] * block.elements,
        "N": out.shape[1],
        "bits": block.bits,
        "block_size": block.elements,
    }
    return e.add("com.microsoft.MatMulNBits", out, x, *weights, **sizes, accuracy_level=_INT8_ACTIVATIONS)


@handles(BlockRows)
def _rows(e: OnnxEmitter, op: BlockRows, out: TensorType, numbers: Value, matrix: Value) -> Value:
    block, (codes, scales) = N_BITS_FORMATS[op.format], _codes_and_scales(e, op.format, matrix)
    table = e.reshape(codes, (codes.shape[0], codes.shape[1] * codes.shape[2]))
    sizes = {"bits": block.bits, "block_size": block.elements}
    return e.add("com.microsoft.GatherBlockQuantized", out, table, numbers, scales, **sizes)

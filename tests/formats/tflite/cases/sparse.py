"""Sparse weights, in rows and in blocks."""

import numpy as np
from ai_edge_litert import schema_py_generated as litert

from tests.formats.tflite.models import Tensor, op, table
from tests.formats.tflite.oracle import Case, floats, seed, x

seed(9)


def _vector(values, kind):
    name = f"{kind}Vector"
    return getattr(litert.SparseIndexVector, name), table(getattr(litert, f"{name}T"), values=list(map(int, values)))


def sparse(dense, block=None, order=(0, 1), kind="Int32"):
    """A matrix with its second level compressed: whole blocks of it, if they have a shape."""
    height, width = block or (1, 1)
    tiles = dense.reshape(dense.shape[0] // height, height, -1, width).transpose(0, 2, 1, 3).transpose(*order, 2, 3)
    present = tiles.any((2, 3))
    compressed = table(litert.DimensionMetadataT, format=litert.DimensionType.SPARSE_CSR)
    compressed.arraySegmentsType, compressed.arraySegments = _vector(np.cumsum([0, *present.sum(1)]), kind)
    compressed.arrayIndicesType, compressed.arrayIndices = _vector(np.nonzero(present)[1], kind)
    outer, *inner = (table(litert.DimensionMetadataT, denseSize=size) for size in (len(tiles), *(block or ())))
    sparsity = table(
        litert.SparsityParametersT,
        traversalOrder=[*order, 2, 3] if block else list(order),
        blockMap=[0, 1] if block else None,
        dimMetadata=[outer, compressed, *inner],
    )
    return Tensor(dense.dtype, dense.shape, raw=tiles[present].tobytes(), fields={"sparsity": sparsity})


def _holes(rows, columns, block=(1, 1)):
    kept = floats(rows // block[0], columns // block[1]) > 0.5
    return floats(rows, columns) * np.kron(kept, np.ones(block, "float32"))


CASES = [
    Case(op("DENSIFY", sparse(_holes(5, 7), kind="Uint8")), "rows"),
    Case(op("DENSIFY", sparse(_holes(5, 7).astype("float16"), order=(1, 0), kind="Uint16")), "columns"),
    Case(op("DENSIFY", sparse(_holes(6, 12, (2, 4)), (2, 4))), "blocks"),
    Case(op("FULLY_CONNECTED", x(2, 7), sparse(_holes(5, 7)), floats(5), keepNumDims=False), "sparse"),
]

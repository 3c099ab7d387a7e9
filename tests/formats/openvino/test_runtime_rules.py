"""Corners where OpenVINO differs from NumPy or from ONNX."""

import numpy as np
import pytest

from tests.formats.openvino.nets import Const, floats, single
from tests.formats.openvino.oracle import check

X, IMAGE = floats(2, 3, 4), floats(1, 6, 3, 6)
BEYOND = np.array([[2, 10, -1], [-20, 0, 3]])

NETS = {
    "gather": single("Gather-8", X, BEYOND, 1),
    "gather in batches": single("Gather-8", X, BEYOND, 2, batch_dims=1),
    "gather by constants": single("Gather-8", X, [0, 7], 1),
    "slice": single("Slice-8", X, [-10], [-20], [-1], [1]),
    "strided slice": single("StridedSlice", X, [0, -9], [2, -20], [1, -1], begin_mask=[0, 0], end_mask=[0, 0]),
    "strided slice after an ellipsis": single(
        "StridedSlice", X, [0, -9], [0, -20], [1, -1], begin_mask=[0, 0], end_mask=[0, 0], ellipsis_mask=[1, 0]
    ),
    **{
        f"a third by {kind}": single(
            "Interpolate-11", IMAGE, scales, [2, 3], mode="nearest", shape_calculation_mode="scales"
        )
        for kind, scales in (("constants", [0.333333] * 2), ("an input", np.full(2, 0.333333, "float32")))
    },
    **{
        f"even norm over {axes}": single("LRN", IMAGE, axes, alpha=1, beta=0.75, bias=1, size=4)
        for axes in ([1], [2, 3])
    },
}


@pytest.mark.parametrize("name", NETS)
def test_matches_openvino(name, backend, tmp_path):
    check(NETS[name], tmp_path, backend)


def test_antialiasing_follows_the_specification(tmp_path):
    """Interpolate-4's specification says that `antialias` is a flag "to perform anti-aliasing".

    The CPU plugin ignores it. OpenVINO's reference obeys it, and is what folds this constant picture.
    """
    options = {"mode": "linear", "shape_calculation_mode": "sizes", "antialias": True}
    check(single("Interpolate-4", Const(IMAGE), [2, 3], [2 / 3, 0.5], [2, 3], **options), tmp_path, "reference")

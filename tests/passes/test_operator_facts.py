"""What operators say of their axes agrees with their NumPy references."""

import itertools

import numpy as np
import pytest

from strop.ir.axes import inverse
from strop.ir.types import F32, I8, Quantization
from strop.ops.indexing import Gather
from strop.ops.movement import Concat, Expand, Pad, Slice
from strop.ops.ordering import TopK
from strop.ops.quantized import Quantize
from strop.ops.reduction import ArgReduce, Cumulate, Normalize, Reduce, Softmax
from strop.ops.spatial import Pool, Resize, Sampling, Window

X = np.random.default_rng(0).standard_normal((3, 4, 1, 5)).astype(F32)
PERMUTABLE = [
    (Reduce("max", (0, 3)),),
    (Normalize((1, 3), 1e-5),),
    (ArgReduce("min", 1),),
    (Cumulate("add", 3),),
    (Softmax(0),),
    (Concat(1),),
    (Gather(1), np.array([2, 0])),
    (Pad((0, 1, 0, 0), (0, 0, 0, 2)), np.float32(7)),
    (Slice((0, 1, 0, 4), (1, 2, 1, -1), (3, 2, 1, 3)),),
    (Expand((3, 4, 2, 5)),),
    (Resize((Sampling(1, 8, 1, 0, 2),), linear=True),),
    (Quantize(I8, Quantization.of([0.1, 0.2, 0.3, 0.4], 0, 1)),),
]


def name(case):
    return case[0].name


@pytest.mark.parametrize("case", PERMUTABLE, ids=name)
def test_an_operator_moves_in_front_of_any_transpose(case):
    op, *others = case
    for order in itertools.permutations(range(X.ndim)):
        moved = op.on_source_axes(order).evaluate(X.transpose(inverse(order)), *others)
        np.testing.assert_allclose(moved.transpose(order), op.evaluate(X, *others), rtol=1e-6)


@pytest.mark.parametrize("case", [*PERMUTABLE, (TopK(2),), (Pool("max", (Window(2), Window(1))),)], ids=name)
def test_indices_of_the_other_axes_are_computed_alike(case):
    op, *others = case
    spared = set(range(X.ndim)).difference(op.working_axes(X.shape))
    assert spared
    for axis in spared:
        rolled = op.evaluate(np.roll(X, 1, axis), *others)
        np.testing.assert_allclose(rolled, np.roll(op.evaluate(X, *others), 1, axis), rtol=1e-6)

"""No run repeats work on constants, however large its result is."""

import numpy as np
import pytest

import strop
from strop.backends.cpu.compiler import lowered
from strop.ops.linear import MatMul

rng = np.random.default_rng(0)
COLUMN, ROW = rng.random((512, 4), np.float32), rng.random((4, 512), np.float32)


def sines(b):
    return b.map("sin", b.constant(COLUMN[:, :1]) * ROW[:1])


WEIGHTS = {
    "sines": (sines, np.sin(COLUMN[:, :1] * ROW[:1])),
    "low rank": (lambda b: b.constant(COLUMN) @ ROW + 1, COLUMN @ ROW + 1),
    "tiles": (lambda b: b.tile(b.constant(ROW), [128, 1]), np.tile(ROW, [128, 1])),
    "joined": (lambda b: b.concat([b.full([508, 512], 0.5), ROW]), np.concatenate([np.full((508, 512), 0.5), ROW])),
}


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_that_are_computed_become_constants(name, in_loop):
    make, want = WEIGHTS[name]
    b, x = strop.GraphBuilder(), rng.random((3, 512), np.float32)
    given, weights = b.input("x", ["n", 512]), make(b)
    assert weights.data is None
    if in_loop:
        (y,) = b.while_loop(lambda y: b.reduce("max", y) < 1, lambda y: [y @ weights], [given])
    b.output("y", y if in_loop else given @ weights)
    (product,) = (node for node in lowered(b.graph()).walk() if isinstance(node.op, MatMul))
    assert product.inputs[1].data is not None
    np.testing.assert_allclose(strop.Session(b.graph(), cache=False)(x), x @ want, rtol=1e-4)


def test_a_table_is_computed_once_and_a_mask_is_never_stored():
    b = strop.GraphBuilder()
    places = b.range(0, 512, 1)
    b.output("y", b.where(places[:, None] < places, b.input("x", [512, 512]), sines(b)))
    names = [node.op.name for node in lowered(b.graph()).nodes]
    assert "sin" not in names
    assert "less" in names

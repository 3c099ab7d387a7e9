"""The ways in which exporters spell attention, and graphs that only look like it."""

import random

import numpy as np
import pytest

from strop.builder import GraphBuilder
from strop.errors import InputError
from strop.ops.attention import Attention
from strop.passes import recognise_attention
from tests.campaigns import seeds
from tests.passes.helpers import feeds_for, finished, interpret, names, nodes, noise, rewritten

LEAST = float(np.finfo(np.float32).min)
SIZES = {"n": 2, "t": 9, "p": 3, "u": 9}


def recognised(b, *results, sizes=SIZES, **options):
    """The attention nodes after a rewrite that changed no result."""
    b.output("first", results[0])
    with np.errstate(all="ignore"):
        graph = rewritten(b, *results, passes=[recognise_attention], feeds=feeds_for(b.graph(), sizes), **options)
    return nodes(graph, "Attention"), graph


def only(b, result, **options):
    (node,), graph = recognised(b, result, **options)
    assert "Softmax" not in names(graph)
    return node


def operands(b, *, heads=4, shared=4, queries="t", keys="t"):
    return b.input("q", ["n", heads, queries, 8]), *(b.input(name, ["n", shared, keys, 8]) for name in "kv")


def swapped(b, x):
    return b.move_axis(x, -1, -2)


def distance(b, scores):
    """From the query, which comes after any cached keys, to the key."""
    *_, queries, keys = scores.shape
    return b.iota(keys) - (b.iota(queries) + b.tensor(keys - queries))[:, None]


def padding(b, length="t"):
    return b.input("kept", ["n", 1, 1, length], "bool")


STEPS = {
    "divided": lambda b, s: s / 3,
    "scaled at run time": lambda b, s: s / (abs(b.input("scale", [1])) + 1),
    "scaled by head": lambda b, s: s * noise(4, 1, 1),
    "capped": lambda b, s: b.tanh(s * 0.3 / 2) * 2,
    "biased": lambda b, s: b.input("bias", [4, "t", "t"]) + s,
    "scaled after the bias": lambda b, s: (s + b.input("bias", [4, 1, "t"])) * 0.25,
    "less a mask": lambda b, s: s - b.cast(padding(b), "float32") * 20,
    "filled": lambda b, s: b.where(padding(b), -1e4, s),
    "clamped": lambda b, s: b.map("max", s + b.where(padding(b), 0.0, -np.inf), LEAST),
    "flattened": lambda b, s: b.reshape(b.reshape(s, [-1, s.shape[3]]) * 0.5, s.shape),
    "broadcast by a mask": lambda b, s: s + b.input("bias", [3, 1, 1, "t", "t"]),
    "broadcast by a scale": lambda b, s: s * np.full([3, 1, 1, 1, 1], 0.5, np.float32),
}


@pytest.mark.parametrize("step", STEPS)
def test_steps_before_the_softmax(b, step):
    q, k, v = operands(b)
    only(b, b.softmax(STEPS[step](b, q @ swapped(b, k))) @ v)


NEAR_MISSES = {
    "another axis": lambda b, s: b.softmax(s, -2),
    "scaled by key": lambda b, s: b.softmax(s * b.input("scale", ["t"])),
    "the divisor": lambda b, s: b.softmax(b.input("x", [1]) / s),
    "subtracted": lambda b, s: b.softmax(b.input("x", ["t"]) - s),
    "negated": lambda b, s: b.softmax(b.tanh(s) * -2),
    "capped after the mask": lambda b, s: b.softmax(b.tanh(s + b.input("bias", ["t"]))),
    "capped twice": lambda b, s: b.softmax(b.tanh(b.tanh(s) * 3)),
    "scaled after a fill": lambda b, s: b.softmax(b.where(padding(b), s, -2.0) * 0.5),
    "two fills": lambda b, s: b.softmax(b.where(distance(b, s) <= 0, b.where(padding(b), s, -2.0), 1.0)),
    "filled from a tensor": lambda b, s: b.softmax(b.where(padding(b), s, b.input("x", ["t"]))),
    "rectified": lambda b, s: b.softmax(b.map("max", s + b.input("bias", ["t"]), 0.0)),
    "transposed after the mask": lambda b, s: b.softmax(swapped(b, s + b.input("bias", ["t"]))),
    "transposed after the softmax": lambda b, s: swapped(b, b.softmax(s)),
    "weights masked": lambda b, s: b.where(padding(b), b.softmax(s), 0.0),
    "one key repeated": lambda b, s: b.expand(b.softmax(s[..., :1]), s.shape),
    "over all queries": lambda b, s: b.reshape(b.softmax(b.flatten(s, 2)), s.shape),
    "heads mixed": lambda b, s: b.softmax(b.move_axis(b.move_axis(s, 1, -1) @ noise(4, 4), -1, 1)),
}


@pytest.mark.parametrize("weights", NEAR_MISSES)
def test_near_misses_keep_their_results(b, weights):
    q, k, v = operands(b)
    recognised(b, NEAR_MISSES[weights](b, q @ swapped(b, k)) @ v)


def test_weights_that_are_needed_anyway_are_not_computed_twice(b):
    q, k, v = operands(b)
    weights = b.softmax(q @ swapped(b, k))
    assert not recognised(b, weights @ v, weights)[0]


def test_dense_layers_around_a_softmax_are_not_attention(b):
    x = b.input("x", [8, 8])
    assert not recognised(b, b.softmax(x @ noise(8, 8)) @ x, b.softmax(x @ x) @ noise(8, 4))[0]


def test_pytorchs_scaled_dot_product(b):
    """Both operands are scaled, and a row that sees nothing gives zeros."""
    q, k, v = operands(b, shared=2)
    k, v = (REPEATS["expand"](b, x) for x in (k, v))
    scores = (q * 0.6) @ (swapped(b, k) * 0.6)
    weights = b.softmax(scores + b.where(b.input("seen", ["t", 1], "bool"), 0.0, -np.inf))
    node = only(b, b.where(~b.map("equal", weights, weights), 0.0, weights) @ v)
    assert (node.op.scale, node.op.group, node.op.zero_nan_rows) == (pytest.approx(0.36), 2, True)


def any_seen(b, scores, axis=-1):
    return b.cast(b.reduce("max", b.cast(~b.map("equal", scores, -np.inf), "int64"), axis, keep=True), "bool")


@pytest.mark.parametrize("axis", [-1, -2])
def test_pytorchs_safe_softmax(b, axis):
    q, k, v = operands(b)
    scores = q @ swapped(b, k) + b.where(b.input("seen", ["t", 1], "bool"), 0.0, -np.inf)
    found, _ = recognised(b, b.where(~any_seen(b, scores, axis), 0.0, b.softmax(scores)) @ v)
    assert len(found) == (axis == -1)


@pytest.mark.parametrize("multiplied", [False, True])
@pytest.mark.parametrize("hidden", [-np.inf, -1e9, -3.0])
@pytest.mark.parametrize("same", [False, True])
def test_weights_that_are_masked_again(b, multiplied, hidden, same):
    """As in Keras. Some rows see nothing."""
    q, k, v = operands(b)
    seen = padding(b) & b.input("rows", ["t", 1], "bool")
    weights, again = b.softmax(b.where(seen, q @ swapped(b, k), hidden)), seen if same else ~seen
    weights = weights * b.cast(again, "float32") if multiplied else b.where(again, weights, 0.0)
    found, _ = recognised(b, weights @ v)
    assert len(found) == (same and (hidden == -1e9 or (hidden == -np.inf and not multiplied)))


def test_weights_rounded_to_16_bits(b):
    q, k, v = operands(b)
    only(b, b.cast(b.cast(b.softmax(q @ swapped(b, k)), "float16"), "float32") @ v, tolerance=1e-3)


def test_channels_first(b):
    q, k, v = (b.input(name, ["n", 2, 8, "t"]) for name in "qkv")
    only(b, v @ swapped(b, b.softmax(swapped(b, q) @ k * 0.3)))


def test_keys_times_queries(b):
    q, k, v = operands(b, queries="p")
    only(b, b.softmax(swapped(b, k @ swapped(b, q)) + b.input("bias", ["t"])) @ v)


def test_masks_on_either_side_of_splitting_the_heads(b):
    """As in BLOOM and OPT. Neither mask grows to the size of the scores."""
    q, k, v = (b.flatten(x, 0, 1) for x in operands(b))
    scores = q @ swapped(b, k) + b.flatten(b.input("slopes", ["n", 4, 1, "t"]), 0, 1)
    scores = b.reshape(scores, [-1, 4, *scores.shape[1:]]) + b.input("mask", ["n", 1, "t", "t"])
    slopes, mask = only(b, b.softmax(b.flatten(scores, 0, 1)) @ v).inputs[4:]
    assert slopes.shape[2] == mask.shape[1] == 1


def test_a_mask_for_each_window(b):
    """As in Swin."""
    q, k, v = (b.flatten(b.input(name, ["n", 3, 2, 9, 8]), 0, 1) for name in "qkv")
    scores = q @ swapped(b, k) + noise(2, 9, 9)
    masked = b.reshape(scores, [-1, 3, 2, 9, 9]) + noise(3, 1, 9, 9)
    bias, mask = only(b, b.softmax(b.reshape(masked, scores.shape)) @ v).inputs[4:]
    assert bias.shape[0] == mask.shape[1] == 1


def test_groups_of_heads_stacked_as_queries(b):
    """As LiteRT's language models have them."""
    q, k, v = operands(b, shared=2)
    n, _, t, _ = q.shape
    scores = b.reshape(q, [n, 2, 2 * t, 8]) @ swapped(b, k)
    masked = b.reshape(scores, [n, 4, t, t]) + b.input("mask", ["t", "t"])
    only(b, b.softmax(b.reshape(masked, scores.shape)) @ v)


@pytest.mark.parametrize("stretched", ["q.0", "q.2", "k.0", "v.0", "mask.0", "mask.2", "mask.3", None])
def test_sizes_that_are_not_known_to_agree(b, stretched):
    """Each open axis of an OpenVINO IR is a size of its own, which may be 1 and broadcast."""
    q, k, v = (b.input(name, [None, 4, None, 8]) for name in "qkv")
    scores = q @ swapped(b, k) + b.input("mask", [None, 1, None, None])
    sizes = {f"{name}.{axis}": size for name in ("q", "k", "v", "mask") for axis, size in ((0, 2), (2, 5), (3, 5))}
    only(b, b.softmax(scores) @ v, sizes={**sizes, stretched: 1})


@seeds(60, 2000, batch=60)
def test_any_regrouping_of_the_leading_axes(batch):
    layouts = [(12,), (2, 6), (6, 2), (3, 4), (2, 3, 2), (1, 12), (12, 1), (3, 1, 4), (2, 2, 3)]
    for seed in batch:
        b, pick = GraphBuilder(), random.Random(seed).choice

        def operand(name, leading, *matrix, b=b, pick=pick):
            shape = [pick([size, size, 1]) for size in leading]
            return b.input(name, [*shape[pick([0, 0, 1]) :], *matrix])

        layout = pick(layouts)
        x = b.input("q", [*layout, 4, 8]) @ operand("k", layout, 8, 5)
        for step in range(pick([1, 2, 3])):
            x = b.reshape(x, [*pick(layouts), 4, 5])
            x = x + operand(f"mask{step}", x.shape[:-2], pick([1, 4]), 5)
        x = b.reshape(b.softmax(b.reshape(x, [*pick(layouts), 4, 5])), [*pick(layouts), 4, 5])
        only(b, x @ operand("v", [pick([3, 1]) if size == 1 else size for size in x.shape[:-2]], 5, 6))


def repeated(b, x, axis):
    spread = b.expand(b.unsqueeze(x, axis + 1), [*x.shape[: axis + 1], 2, *x.shape[axis + 1 :]])
    return b.flatten(spread, axis, axis + 1)


REPEATS = {
    "expand": lambda b, x: repeated(b, x, 1),
    "tile": lambda b, x: b.flatten(b.tile(x[:, :, None], [1, 1, 2, 1, 1]), 1, 2),
    "gather": lambda b, x: b.gather(x, b.constant([0, 0, 1, 1]), 1),
    "before the transpose": lambda b, x: b.move_axis(repeated(b, b.move_axis(x, 1, 2), 2), 2, 1),
    "before a cast": lambda b, x: b.cast(repeated(b, b.cast(x, "float16"), 1), "float32"),
}
INTERLEAVINGS = {
    "tiled whole": lambda b, x: b.tile(x, [1, 2, 1, 1]),
    "gathered in turn": lambda b, x: b.gather(x, b.constant([0, 1, 0, 1]), 1),
    "positions repeated": lambda b, x: b.reshape(repeated(b, x, 2), [x.shape[0], 4, *x.shape[2:]]),
}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("how", [*REPEATS, *INTERLEAVINGS])
def test_only_heads_that_repeat_in_runs_are_grouped(b, how, whole):
    q, k, v = operands(b, shared=2)
    k, v = ((REPEATS | INTERLEAVINGS)[how](b, x) for x in (k, v))
    y = b.add(Attention(), q, k, v, b.tensor(0)) if whole else b.softmax(q @ swapped(b, k)) @ v
    node = only(b, y)
    assert (node.op.group, node.inputs[1].shape[1]) == ((2, 2) if how in REPEATS else (1, 4))


def test_heads_that_share_keys_by_broadcasting(b):
    q, k, v = operands(b, shared=1)
    assert only(b, b.softmax(q @ swapped(b, k)) @ v).op.group == 4


def test_keys_and_values_that_repeat_differently(b):
    q, k, v = operands(b, shared=2)
    only(b, b.softmax(q @ swapped(b, repeated(b, k, 1))) @ v[:, :1])


def corner(b, array, s):
    return b.constant(array)[: s.shape[2], : s.shape[3]]


def added(b, s, seen, hidden=-np.inf):
    return s + b.where(seen, 0.0, hidden)


TRIANGLE = np.tri(16, dtype=np.float32)
# How the scores are masked; then what is seen behind and ahead, and how many masks remain.
WINDOWS = {
    "causal": (lambda b, s: b.where(distance(b, s) <= 0, s, -np.inf), None, 0, 0),
    "filled": (lambda b, s: b.where(distance(b, s) > 0, LEAST, s), None, 0, 0),
    "added": (lambda b, s: added(b, s, distance(b, s) < 1, LEAST), None, 0, 0),
    "multiplied": (lambda b, s: s + b.cast(distance(b, s) > 0, "float32") * LEAST, None, 0, 0),
    "sliding": (lambda b, s: added(b, s, (distance(b, s) <= 0) & (distance(b, s) > -3)), 2, 0, 0),
    "both ways": (lambda b, s: added(b, s, ~((distance(b, s) > 2) | (distance(b, s) < -2))), 4, 0, 0),
    "ahead only": (lambda b, s: added(b, s, distance(b, s) >= 0), 0, None, 0),
    "a buffer": (lambda b, s: b.where(b.map("equal", corner(b, TRIANGLE, s), 0), -np.inf, s), None, 0, 0),
    "a band": (lambda b, s: added(b, s, corner(b, TRIANGLE - np.tri(16, k=-4), s) > 0), 3, 0, 0),
    "and padding": (lambda b, s: added(b, s, (distance(b, s) <= 0) & padding(b)), None, 0, 1),
    "or padded": (lambda b, s: b.where((distance(b, s) > 0) | padding(b), -np.inf, s), None, 0, 1),
    "plus a bias": (lambda b, s: s + added(b, b.input("bias", [4, 1, "t"]), distance(b, s) <= 0), None, 0, 1),
    "strictly behind": (lambda b, s: added(b, s, distance(b, s) < 0), None, 0, 0),
    # A row that sees no key weighs them all alike where the mask is finite, even those that come later.
    "finite, strictly behind": (lambda b, s: added(b, s, distance(b, s) < 0, LEAST), None, None, 1),
    "finite, strictly ahead": (lambda b, s: added(b, s, distance(b, s) > 0, LEAST), None, None, 1),
    "finite, and padding": (lambda b, s: added(b, s, (distance(b, s) <= 0) & padding(b), LEAST), None, None, 1),
    "only discouraged": (lambda b, s: added(b, s, distance(b, s) <= 0, -3.0), None, None, 1),
    "or a prefix": (lambda b, s: added(b, s, (distance(b, s) <= 0) | padding(b)), None, None, 1),
    "all but a band": (lambda b, s: added(b, s, (distance(b, s) <= 0) | (distance(b, s) > 2)), None, None, 1),
    "by position": (lambda b, s: added(b, s, b.iota(s.shape[3]) < 4), None, None, 1),
    "by head": (lambda b, s: added(b, s, distance(b, s) <= b.iota(4)[:, None, None]), None, None, 1),
    "blocks": (lambda b, s: added(b, s, corner(b, np.kron(np.tri(8), np.ones([2, 2])), s) > 0), None, None, 1),
    "reversed": (lambda b, s: added(b, s, b.flip(distance(b, s), 0) <= 0), None, None, 1),
}


@pytest.mark.parametrize("length", ["t", 9])
@pytest.mark.parametrize("mask", WINDOWS)
def test_windows(mask, length):
    b = GraphBuilder(shapes={} if length == "t" else {name: [2, 4, 9, 8] for name in "qkv"})
    masked, *wanted = WINDOWS[mask]
    q, k, v = operands(b)
    node = only(b, b.softmax(masked(b, q @ swapped(b, k))) @ v)
    assert [node.op.behind, node.op.ahead, len(node.inputs) - 4] == wanted


@pytest.mark.parametrize("past", [0, 3])
def test_a_window_after_a_cache(b, past):
    q, k, v = operands(b)
    k, v = (b.concat([b.input(name, ["n", 4, "p", 8]), x], 2) for name, x in (("old k", k), ("old v", v)))
    scores = q @ swapped(b, k)
    node = only(b, b.softmax(added(b, scores, distance(b, scores) <= 0, LEAST)) @ v, sizes={**SIZES, "p": past})
    assert (node.op.ahead, len(node.inputs)) == (0, 4)


@pytest.mark.parametrize("alike", [False, True])
def test_a_constant_mask_for_each_head(b, alike):
    q, k, v = operands(b, queries=9, keys=9)
    seen = np.stack([np.tri(9, k=0 if alike else head, dtype=bool) for head in range(4)])
    assert only(b, b.softmax(b.where(b.constant(seen), q @ swapped(b, k), -np.inf)) @ v).op.ahead == (
        0 if alike else None
    )


def test_a_triangle_that_may_be_stretched_is_no_window(b):
    q, k, v = operands(b)
    places = b.iota(b.input("other", ["u"]).shape[0])
    only(b, b.softmax(added(b, q @ swapped(b, k), places <= places[:, None])) @ v, sizes={**SIZES, "u": 1})


def test_a_sequence_longer_than_the_buffer_is_still_refused(b):
    q, k, v = operands(b)
    graph = recognise_attention(finished(b, b.softmax(WINDOWS["a buffer"][0](b, q @ swapped(b, k))) @ v))
    with pytest.raises(InputError, match="cannot broadcast"):
        interpret(graph, feeds_for(graph, {**SIZES, "t": 17}))

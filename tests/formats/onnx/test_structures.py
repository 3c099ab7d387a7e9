"""Models whose structure depends on their inputs are compiled once for each structure, and never for each input."""

import pickle

import numpy as np
import pytest

import strop
from strop.session.opening import Config
from tests.formats.onnx.helpers import assert_close, ints, oracle, parsed, real


@pytest.fixture
def builds(monkeypatch):
    """The back ends that have been built."""
    built, build = [], Config._build
    monkeypatch.setattr(Config, "_build", lambda *args: built.append(build(*args)) or built[-1])
    return built


SQUEEZE = "g (float[b, 1, t, 4] x) => (y) { s = Squeeze(x) y = Tanh(s) }"
NOTHING_FOUND = """g (float[n, 2] x) => (y) {
    zero = Constant<value = float {0}>() first = Constant<value = int64 {0}>()
    score = Gather<axis = 1>(x, first) keep = Greater(score, zero) found = Compress<axis = 0>(x, keep)
    count = Size(found) none = Equal(count, first)
    r = If(none) <then_branch = a () => (e) { e = Constant<value = float[1] {7}>() },
                  else_branch = b () => (f) { f = Identity(found) }>
    y = Neg(r)
}"""
AXIS_FROM_DATA = """g (float[n, 3] x) => (y) {
    total = ReduceSum<keepdims = 0>(x) zero = Constant<value = float[1] {0}>() above = Greater(total, zero)
    axis = Cast<to = 7>(above) y = ReduceMax<keepdims = 0>(x, axis)
}"""
SQUEEZE_IN_A_LOOP = """g (float[n, m] x) => (y) {
    trips = Constant<value = int64 {2}>() start = Constant<value = float {0}>()
    y = Loop(trips, "", start) <body = b (int64 i, bool c, float total) => (bool go, float more) {
        go = Identity(c) one = Constant<value = int64[1] {1}>() from = Constant<value = int64[1] {0}>()
        k = Mul(i, from) rows = Slice(x, k, one) s = Squeeze(rows) shape = Shape(s) rank = Size(shape)
        f = Cast<to = 1>(rank) more = Add(total, f)
    }>
}"""
SCALAR_TOTAL = """g (float[n, 3] x, int64 trips) => (y) {
    start = Constant<value = float {1}>()
    y = Loop(trips, "", start) <body = b (int64 i, bool c, total) => (bool go, more) {
        go = Identity(c) row = Gather(x, i) more = Add(total, row)
    }>
}"""
STACKED_TOTALS = SCALAR_TOTAL.replace("y = Loop", "last, y = Loop").replace("go, more) {", "go, more, each) {")
STACKED_TOTALS = STACKED_TOTALS.replace("Add(total, row)", "Add(total, row) each = Neg(more)")
REPEATS = """g (float[n, 2] x, int64[n] counts) => (y) {
    n = Shape(counts) ones = ConstantOfShape<value = int64[1] {1}>(n) trips = Size(counts)
    each = SplitToSequence(counts, ones) rows = SplitToSequence(x, ones) empty = SequenceEmpty<dtype = 1>()
    all = Loop(trips, "", empty) <body = b (int64 i, bool c, seq(float) so_far) => (bool go, more) {
        go = Identity(c) count = SequenceAt(each, i) row = SequenceAt(rows, i) two = Constant<value = int64[1] {2}>()
        shape = Concat<axis = 0>(count, two) copies = Expand(row, shape) more = SequenceInsert(so_far, copies)
    }>
    y = ConcatFromSequence<axis = 0>(all)
}"""
UNEVEN_PARTS = """g (float[n, 2] x, int64[k] sizes, int64 at) => (y) {
    parts = SplitToSequence(x, sizes) y = SequenceAt(parts, at)
}"""
CHUNKS = """g (float[n, 2] x, int64 at) => (y) {
    three = Constant<value = int64 {3}>() parts = SplitToSequence(x, three) y = SequenceAt(parts, at)
}"""
ONE_NAME = """g (float[b, s, 4] q, float[b, s, 4] k) => (y) { t = Transpose<perm = [0, 2, 1]>(k) y = MatMul(q, t) }"""
DEFAULT = "g (float[n] x, float[2] w) => (y) <float[2] w = {1, 2}> { s = ReduceSum(w) y = Mul(x, s) }"
EMPTY_PART = "g (float[n, w] x, float[m, 4] z) => (y) { y = Concat<axis = 0>(x, z) }"


def each(name, arrays, **others):
    return [{name: x, **others} for x in arrays]


@pytest.mark.parametrize(
    ("text", "inputs", "structures"),
    [
        (SQUEEZE, each("x", [real(b, 1, t, 4) for b, t in [(1, 5), (1, 6), (2, 7), (3, 2), (1, 1), (1, 9)]]), 3),
        (NOTHING_FOUND, each("x", [abs(real(n, 2)) * (-1) ** n for n in range(2, 8)]), 2),
        (AXIS_FROM_DATA, each("x", [abs(real(n, 3)) * (-1) ** n for n in range(2, 8)]), 2),
        (SQUEEZE_IN_A_LOOP, each("x", [real(2, 3), real(3, 4), real(2, 1), real(2, 5)]), 2),
        (SCALAR_TOTAL, [{"x": real(4, 3), "trips": np.array(n)} for n in (3, 1, 0, 4, 0)], 2),
        (STACKED_TOTALS, [{"x": real(4, 3), "trips": np.array(n)} for n in (3, 1, 4)], 1),
        (REPEATS, [{"x": real(n, 2), "counts": np.arange(n) % 3 + 1} for n in (3, 5, 1)], 1),
        (UNEVEN_PARTS, each("at", map(np.array, (0, 2, -2)), x=real(6, 2), sizes=ints(1, 3, 2)), 1),
        (CHUNKS, each("at", map(np.array, (0, 2, -1, -3)), x=real(7, 2)), 1),
        ("g (float[] x) => (y) { y = Relu(x) }", each("x", [real(2), real(3), real(2, 2)]), 2),
        (ONE_NAME, [{"q": real(2, a, 4), "k": real(2, b, 4)} for a, b in [(3, 3), (1, 7), (4, 2), (5, 5)]], 2),
        (DEFAULT, [{"x": real(3)}, {"x": real(4), "w": real(2)}, {"x": real(2), "w": real(2)}, {"x": real(1)}], 2),
        (EMPTY_PART, each("x", [real(0, 0), real(0, 7), real(3, 4)], z=real(2, 4)), 1),
    ],
    ids=lambda x: x.split("{")[1].strip()[:30] if isinstance(x, str) else "",
)
def test_as_onnx_runtime_with_one_build_for_each_structure(text, inputs, structures, backend, builds):
    model = parsed(text)
    session = strop.Session(model, backend=backend, cache=False)
    for feeds in inputs * 2:
        assert_close(session.run(feeds).values(), oracle(model, feeds))
    assert len(builds) == structures


def test_cases_come_from_the_cache_and_survive_a_pickle(tmp_path, builds):
    model, inputs = parsed(SQUEEZE), [real(1, 1, 5, 4), real(2, 1, 1, 4)]
    first = strop.Session(model, cache=tmp_path)
    for session in (first, strop.Session(model, cache=tmp_path), pickle.loads(pickle.dumps(first))):
        for x in inputs:
            out = np.empty_like(x.squeeze())
            assert session.run({"x": x}, out={"y": out})["y"] is out
            np.testing.assert_allclose(out, np.tanh(x.squeeze()), atol=1e-6)
    assert len(builds) == 2


def test_a_condition_that_belongs_to_one_case_does_not_refuse_another(backend):
    """The product suits only a batch of 2, and only where something is found."""
    text = NOTHING_FOUND.replace("y = Neg(r)", "t = Shape<start = -1>(r) u = Reshape(x, t) y = Add(u, r)")
    session = strop.Session(parsed(text.replace("float[1] {7}", "float[6] {1, 2, 3, 4, 5, 6}")), backend=backend)
    for _ in range(2):
        assert session(np.ones((1, 2), np.float32)).shape == (1, 2)
        assert session(-np.ones((3, 2), np.float32)).shape == (6,)


def test_a_rank_that_changes_between_iterations_is_an_error(backend):
    text = SQUEEZE_IN_A_LOOP.replace("Mul(i, from)", "Add(i, one)").replace("x, k, one", "x, from, k")
    with pytest.raises(strop.InputError, match="which axes have size 1 must not change"):
        strop.Session(parsed(text), backend=backend, cache=False)(real(3, 2))


@pytest.mark.parametrize(
    ("text", "feeds", "message"),
    [
        (ONE_NAME, {"q": real(2, 3, 4), "k": real(3, 3, 4)}, "input 'k' has b = 3, but 'q' has b = 2"),
        (DEFAULT, {"x": real(3), "w": real(3)}, r"input 'w' must have shape \[2\]"),
        (DEFAULT, {"x": real(3), "v": real(2)}, "there is no input 'v'"),
        (DEFAULT, {"w": real(2)}, "input 'x' is missing"),
        (EMPTY_PART, {"x": real(2, 3), "z": real(2, 4)}, "must agree, got 4 and 3"),
        (UNEVEN_PARTS, {"x": real(6, 2), "sizes": ints(1, 3), "at": np.array(0)}, "the sum of the parts"),
        (CHUNKS, {"x": real(6, 2), "at": np.array(2)}, "position 2 is outside a sequence of 2"),
    ],
    ids=lambda x: x[:20] if isinstance(x, str) else "",
)
def test_wrong_feeds_are_still_refused(text, feeds, message, backend):
    with pytest.raises(strop.InputError, match=message):
        strop.Session(parsed(text), backend=backend, cache=False).run(feeds)


def test_names_that_the_user_gives_hold():
    session = strop.Session(parsed(ONE_NAME), shapes={"q": (1, "n", 4), "k": (1, "n", 4)}, backend="reference")
    with pytest.raises(strop.InputError, match="has n = 7"):
        session(real(1, 1, 4), real(1, 7, 4))

"""Subgraphs, functions, sequences and optionals."""

import numpy as np
import pytest

import strop
from tests.formats.onnx.helpers import assert_as_onnxruntime, assert_close, floats, ints, oracle, parsed, real, run

WHILE = """g (float[N] x, float limit) => (float[N] y, float[T] totals) {
    forever = Constant <value_int = 9223372036854775807> ()
    total = ReduceSum <keepdims = 0> (x)
    go = Less(total, limit)
    y, totals = Loop(forever, go, x) <body = b (int64 i, bool c, float[N] v) => (bool more, float[N] w, float s) {
        w = Add(v, x)
        s = ReduceSum <keepdims = 0> (w)
        more = Less(s, limit)
    }>
}"""
GROWING = """g (float[N] x, int64 n) => (float[M] y) {
    go = Constant <value = bool {1}> ()
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[K] v) => (bool more, float[L] w) {
        more = Identity(c)
        odd = Cast <to = 9> (i)
        w = If(odd) <
            then_branch = t () => (float[L] a) { a = Concat <axis = 0> (v, x) },
            else_branch = e () => (float[L] b) { b = Neg(v) }
        >
    }>
}"""
SCAN = """g (float[B, T] x, float[B] start) => (float[B] last, float[B, T] y) {
    last, y = Scan(start, x) <
        num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[B] s, float[B] v) => (float[B] t, float[B] u) { t = Add(s, v) u = Mul(t, v) }
    >
}"""
COLLECTING = """g (float[N, 2] x, int64 n) => (float[M, 2] y, int64 count) {
    rows = SplitToSequence(x)
    none = SequenceEmpty()
    go = Constant <value = bool {1}> ()
    all = Loop(n, go, none) <body = b (int64 i, bool c, seq(float) s) => (bool more, seq(float) t) {
        more = Identity(c)
        row = SequenceAt(rows, i)
        front = Constant <value_int = 0> ()
        t = SequenceInsert(s, row, front)
    }>
    fewer = SequenceErase(all)
    count = SequenceLength(fewer)
    y = ConcatFromSequence <axis = 0> (fewer)
}"""
KNOWN_SEQUENCE = """g (float[N, 3] x, int64 i) => (float[N] picked, float[2, N] joined) {
    columns = SplitToSequence <axis = 1, keepdims = 0> (x)
    picked = SequenceAt(columns, i)
    fewer = SequenceErase(columns)
    negated = SequenceMap(fewer) <body = b (float[N] v) => (float[N] w) { w = Neg(v) }>
    joined = ConcatFromSequence <axis = 0, new_axis = 1> (negated)
}"""
MAYBE = """g (float[N] x, bool wanted) => (float[N] y) {
    maybe = If(wanted) <
        then_branch = t () => (optional(float[N]) a) { n = Neg(x) a = Optional(n) },
        else_branch = e () => (optional(float[N]) b) { b = Optional <type = float[N]> () }
    >
    present = OptionalHasElement(maybe)
    y = If(present) <
        then_branch = t () => (float[N] c) { c = OptionalGetElement(maybe) },
        else_branch = e () => (float[N] d) { d = Identity(x) }
    >
}"""
FUNCTIONS = """g (float[N] x) => (float[N] y, float[N] z) {
    y = local.Twice <slope = 0.5> (x)
    z = local.Twice(x, y)
}
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice <slope: float = 0.25> (a, unused) => (c) { b = local.Leak <alpha: float = @slope> (a) c = local.Leak(b) }
<domain: "local", opset_import: ["": 21]>
Leak <alpha> (a) => (b) { b = LeakyRelu <alpha: float = @alpha> (a) }"""


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        (WHILE, [(floats(1, 2), np.float32(10)), (floats(1), np.float32(40))]),
        (GROWING, [(real(2), np.int64(4)), (real(3), np.int64(0))]),
        (SCAN, [(real(2, 5), real(2)), (real(3, 1), real(3))]),
        (COLLECTING, [(real(5, 2), np.int64(4)), (real(2, 2), np.int64(2))]),
        (KNOWN_SEQUENCE, [(real(4, 3), np.int64(-1)), (real(1, 3), np.int64(1))]),
        (MAYBE, [(real(3), np.True_), (real(2), np.False_)]),
        (FUNCTIONS, [(real(9),)]),
    ],
    ids=["while", "growing", "scan", "collecting", "known sequence", "optional", "functions"],
)
def test_as_onnxruntime(text, runs, backend):
    session = strop.Session(parsed(text), backend=backend)
    for inputs in runs:
        feeds = {spec.name: np.asarray(x) for spec, x in zip(session.inputs, inputs, strict=True)}
        assert_close(session.run(feeds).values(), oracle(parsed(text), feeds))


def test_a_sequence_of_known_structure_needs_no_python():
    assert not [node for node in strop.load(parsed(KNOWN_SEQUENCE)).walk() if "Callback" in node.op.name]


def test_a_loop_that_never_runs_stacks_nothing(backend):
    y, totals = run(parsed(WHILE), {"x": floats(3), "limit": np.float32(0)}, backend)
    assert (y.tolist(), totals.shape) == ([3], (0,))


def test_a_position_outside_a_sequence_names_the_node(backend):
    with pytest.raises(strop.InputError, match=r"\(SequenceAt\): position 2 is outside a sequence of 2"):
        run(parsed(COLLECTING), {"x": real(2, 2), "n": np.int64(3)}, backend)


def test_scan_of_opset_8_pads_short_sequences(backend):
    text = """g (int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (float[2, 1] last, float[2, 3, 1] y) {
        last, y = Scan(lengths, start, x) <
            num_scan_inputs = 1, directions = [1],
            body = b (float[1] s, float[1] v) => (float[1] t, float[1] u) { t = Add(s, v) u = Neg(t) }
        >
    }"""
    assert_as_onnxruntime(parsed(text, 8), {"lengths": ints(2, 3), "start": real(2, 1), "x": real(2, 3, 1)}, backend)


def test_a_function_that_calls_itself_is_refused():
    text = """g (float[1] x) => (float[1] y) { y = local.Again(x) }
    <domain: "local", opset_import: ["local": 1]> Again (a) => (b) { b = local.Again(a) }"""
    with pytest.raises(strop.ModelError, match="'Again' calls itself"):
        strop.load(parsed(text))

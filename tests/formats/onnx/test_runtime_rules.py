"""Corners where the specification is silent, or says otherwise than ONNX Runtime does."""

import itertools

import numpy as np
import pytest

import strop
from tests.formats.onnx.helpers import (
    Fixed,
    Varying,
    assert_as_onnxruntime,
    assert_close,
    floats,
    ints,
    one_node,
    oracle,
    parsed,
    real,
    run,
)

BREAK = """g (float[N] x, int64 n) => (float[N] y, float[T] totals) {{
    y, totals = Loop({trips}, "", x) <body = b (int64 i, bool c, float[N] v) => (bool more, float[N] w, float s) {{
        w = Add(v, x)
        s = ReduceSum <keepdims = 0> (w)
        ten = Constant <value_float = 10.0> ()
        more = Less(s, ten)
    }}>
}}"""


@pytest.mark.parametrize(("trips", "n"), [("n", 100), ("n", 2), ('""', 0)])
def test_a_loop_without_a_condition_still_breaks(trips, n, backend):
    assert_as_onnxruntime(parsed(BREAK.format(trips=trips)), {"x": floats(1, 1), "n": np.array(n)}, backend)


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", "(?i)É", r"\p{L}+", r"\w+", r"\Q1.\E\d", ".", "abc$", "(a+)+b"])
def test_patterns_are_re2s(pattern):
    texts = np.array(["abc", "abc\n", "1.3", "é", "", "a" * 60], object)
    assert_as_onnxruntime(*one_node("RegexFullMatch", texts, pattern=pattern), "reference")


@pytest.mark.parametrize("pattern", [r"(a)\1", "(?=a)a"])
def test_what_re2_lacks_is_refused(pattern):
    with pytest.raises(strop.ModelError, match="cannot read the pattern"):
        strop.load(one_node("RegexFullMatch", np.array(["a"], object), pattern=pattern)[0])


@pytest.mark.parametrize(("queries", "keys", "past"), list(itertools.product((1, 2, 6), (1, 5), (0, 3))))
def test_unidirectional_attention(queries, keys, past):
    operands = [Varying(real(1, n, 4), [1]) for n in (queries, keys, keys)]
    operands += [None, None, None, real(1, 2, past, 2), real(1, 2, past, 2)] if past else []
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 3 if past else 1}
    assert_as_onnxruntime(*one_node("com.microsoft.MultiHeadAttention", *operands, **options), "reference")


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1, 2**40, -(2**63), 1])
@pytest.mark.parametrize("step", [-2, 1])
@pytest.mark.parametrize("given", [Fixed, np.asarray])
def test_the_largest_end_of_a_slice_is_open_both_ways(end, step, given):
    operands = Varying(real(5)), Fixed(ints(-2)), given(ints(end)), Fixed(ints(0)), given(ints(step))
    assert_as_onnxruntime(*one_node("Slice", *operands), "reference")


@pytest.mark.parametrize(("op", "gates", "states"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
def test_an_empty_sequence_ends_in_zeros(op, gates, states):
    operands = real(2, 2, 2), real(1, 2 * gates, 2), real(1, 2 * gates, 2), None, ints(0, 2, dtype="int32")
    model, feeds = one_node(op, *operands, *[real(1, 2, 2)] * states, hidden_size=2, outputs=1 + states)
    assert_as_onnxruntime(model, feeds, "reference")


@pytest.mark.parametrize("counted", [0, 1])
def test_the_overhang_of_a_quantized_pool(counted):
    parameters = [Fixed(np.float32(0.1)), Fixed(np.uint8(100))] * 2
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": counted}
    model, feeds = one_node(
        "com.microsoft.QLinearAveragePool", np.full((1, 1, 6, 6), 200, "uint8"), *parameters, **window
    )
    assert_as_onnxruntime(model, feeds, "reference")


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("MaxPool", {}),
        ("LpPool", {}),
        ("AveragePool", {}),
        *(("AveragePool", {"count_include_pad": 1, "opset": opset}) for opset in (18, 19)),
    ],
)
@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 0), (3, 2, 0), (3, 3, 0), (5, 3, 1)])
def test_a_pool_wider_than_its_input(op, options, size, stride, pad, backend):
    window = {"kernel_shape": [size], "strides": [stride], "pads": [pad, 0], **options}
    model, _ = one_node(op, Varying(real(1, 3, 9), [2]), **window)
    session = strop.Session(model, backend=backend, cache=False)
    for length in range(1, 7):
        x = real(1, 3, length)
        assert_close([session(x)], oracle(model, {"in0": x}))
        assert_as_onnxruntime(*one_node(op, x, **window), "reference")


@pytest.mark.slow
def test_text_recognition_at_width_four(models):
    model = (models / "onnx/ch_PP-OCRv4_rec_infer.onnx").read_bytes()
    assert_as_onnxruntime(model, {"x": real(1, 3, 48, 4)}, "native")


@pytest.mark.parametrize("rest", ["3", "-1"])
@pytest.mark.parametrize("rows", [0, 2])
def test_a_size_that_is_zero_only_at_run_time_copies_its_axis(rest, rows, backend):
    model = parsed(
        f"""g (float[A, 3] x, float[N] like) => (float[] y) {{
        first = Shape(like)
        rest = Constant <value_ints = [{rest}]> ()
        target = Concat <axis = 0> (first, rest)
        y = Reshape(x, target)
    }}""".replace("float[] y", "float[P, Q] y")
    )
    assert_as_onnxruntime(model, {"x": real(2, 3), "like": real(rows)}, backend)


ROWS = floats([-1], [1])


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_a_linear_classifier_with_one_score(transform):
    line = {"coefficients": [0.7], "intercepts": [0.5], "classlabels_ints": [3, 7], "post_transform": transform}
    assert_as_onnxruntime(*one_node("ai.onnx.ml.LinearClassifier", ROWS, **line, opset=3, outputs=2), "reference")


@pytest.mark.parametrize(("voted", "transform"), [(0, "LOGISTIC"), (1, "NONE")])
def test_a_trees_label_is_its_top_class(voted, transform):
    """TreeEnsembleClassifier's specification defines Y as the "top class for each point".

    Where no weight is negative, ONNX Runtime compares the untransformed score with 0.5. Its label for the first row
    then contradicts its own scores, which strop agrees with.
    """
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.0] * 3}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    votes = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [voted] * 2, "weights": [0.2, 0.8]}
    tree = {f"nodes_{k}": v for k, v in nodes.items()} | {f"class_{k}": v for k, v in votes.items()}
    tree |= {"classlabels_int64s": [0, 1], "post_transform": transform}
    model, feeds = one_node("ai.onnx.ml.TreeEnsembleClassifier", ROWS, **tree, opset=3, outputs=2)
    _, scores = oracle(model, feeds)
    assert_close(run(model, feeds, "reference"), [scores.argmax(1), scores])

"""`shapes=` on models that were saved static."""

import numpy as np
import pytest

import strop
from strop.formats.common.retrace import FileBuilder
from tests.formats.models import model_bytes


def reshaping(shape, *targets, then="Relu"):
    steps = " ".join(f"v{n + 1} = Reshape(v{n}, target{n})" for n in range(len(targets)))
    text = f"(float{list(shape)} v0) => (float[] y) {{ {steps} y = {then}(v{len(targets)}) }}"
    return model_bytes(text, **{f"target{n}": np.array(target) for n, target in enumerate(targets)})


@pytest.mark.parametrize(
    ("saved", "targets", "new", "result"),
    [
        ((1, 8, 1, 1), [[1, 8]], (2, 8, 1, 1), (2, 8)),
        ((1, 8, 2, 2), [[1, -1]], (3, 8, 2, 2), (3, 32)),
        ((1, 8, 2, 2), [[-1, 32]], (3, 8, 2, 2), (3, 32)),
        ((1, 1, 1, 8), [[1, 8]], (2, 1, 1, 8), (2, 8)),
        ((1, 8), [[1, 1, 1, 8]], (2, 8), (2, 1, 1, 8)),
        ((4, 6), [[4, 2, 3]], (1, 6), (1, 2, 3)),
        ((1, 3, 5, 8), [[1, 30, 4]], (1, 6, 10, 8), (1, 120, 4)),
        ((1, 3, 5, 8), [[1, -1, 4]], (2, 6, 10, 8), (2, 120, 4)),
        ((1, 6, 5, 5), [[1, 2, 3, 5, 5], [1, 6, 5, 5]], (2, 6, 7, 9), (2, 6, 7, 9)),  # a channel shuffle
        ((1, 5, 8), [[5, 8], [1, 5, 2, 4]], (3, 5, 8), (3, 5, 2, 4)),  # flattened for a dense layer, and back
        ((1, 5, 8), [[5, 8], [1, 5, 2, 4]], (3, 7, 8), (3, 7, 2, 4)),
        ((1, 1, 8), [[-1, 8], [1, -1, 8]], (1, 7, 8), (1, 7, 8)),
        ((5, 1, 8), [[5, -1, 4]], (5, 3, 8), (5, 6, 4)),
        ((1, 12), [[1, -1, 4]], (1, 20), (1, 5, 4)),
    ],
)
def test_sizes_are_carried_through_constant_targets(backend, saved, targets, new, result):
    x = np.arange(np.prod(new), dtype=np.float32).reshape(new)
    y = strop.Session(reshaping(saved, *targets), shapes={"v0": new}, backend=backend)(x)
    np.testing.assert_array_equal(y, x.reshape(result), strict=True)


def test_a_static_batch_can_become_symbolic(backend):
    session = strop.Session(reshaping((1, 8, 2), [1, -1]), shapes={"v0": ("n", 8, 2)}, backend=backend)
    assert session.outputs[0].shape == ("n", 16)
    assert session(np.ones((5, 8, 2), np.float32)).shape == (5, 16)


@pytest.mark.parametrize(
    ("saved", "target", "then", "new"),
    [
        ((1, 16, 3), [1, 4, 4, 3], "Relu", (1, 64, 3)),  # height, width or both?
        ((1, 1, 1, 8), [1, 8], "Relu", (1, 2, 2, 8)),
        ((1, 1, 1, 8), [-1, 8], "Relu", (1, 2, 2, 8)),  # the pixels would pass for a batch
        ((5, 1, 8), [1, 5, 8], "Relu", (5, 2, 8)),  # a transposition in disguise
        ((1, 8), [8], "Softmax", (2, 8)),  # one softmax over both items
        ((1, 4, 8), [-1, 8], "Softmax <axis = 0>", (2, 4, 8)),
        ((1, 12), [1, -1, 4], "Relu", (1, 13)),
    ],
)
def test_what_cannot_be_traced_names_the_constant(saved, target, then, new):
    with pytest.raises(strop.InputError, match=r"saved with 'v0' as .*the constant 'target0' fixes the shape"):
        strop.load(reshaping(saved, target, then=then), shapes={"v0": new})


def test_weights_that_fix_a_size_are_named():
    text = "(float[1, 4] x) => (float[1, 3] y) { y = Gemm <transB = 1> (x, weights) }"
    with pytest.raises(strop.InputError, match="the constant 'weights'"):
        strop.load(model_bytes(text, weights=np.ones((3, 4), np.float32)), shapes={"x": (1, 5)})


@pytest.mark.parametrize(("shape", "readings"), [((5, 4), 1), ((5, 6), 2)])
def test_a_model_is_read_twice_only_if_a_static_size_changes(shape, readings):
    seen = []
    FileBuilder.from_reader(lambda b: seen.append(b.input("x", ["n", 4]).shape), {"x": shape}, None)
    assert seen == [(5, 4), shape][:readings]


@pytest.mark.parametrize("shape", [3, "1,8", (1.5, 8), (-2, 8), (1, 8, 1)])
def test_a_bad_shape(shape):
    with pytest.raises(strop.InputError, match="'v0'"):
        strop.load(reshaping((1, 8), [8]), shapes={"v0": shape})


@pytest.mark.parametrize(
    ("node", "constants", "expected"),
    [
        ("Slice(x, starts, ends)", {"starts": [0, 0], "ends": [1, 2]}, lambda x: x[:, :2]),
        ("Resize(x, , , sizes)", {"sizes": [1, 8]}, lambda x: x.repeat(2, 1)),
    ],
)
def test_other_constants_that_hold_the_batch_follow_it(node, constants, expected, backend):
    model = model_bytes(
        f"(float[1, 4] x) => (float[] y) {{ y = {node} }}", **{k: np.array(v) for k, v in constants.items()}
    )
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.testing.assert_array_equal(
        strop.Session(model, shapes={"x": (2, 4)}, backend=backend)(x), expected(x), strict=True
    )


@pytest.mark.parametrize(
    ("node", "fixed"), [("Gather(x, fixed)", 0), ("Split(x, fixed)", [1]), ("Expand(x, fixed)", [3, 4])]
)
def test_other_constants_that_fix_the_batch_are_named(node, fixed):
    model = model_bytes(f"(float[1, 4] x) => (float[] y) {{ y = {node} }}", fixed=np.array(fixed))
    with pytest.raises(strop.InputError, match="the constant 'fixed' holds"):
        strop.load(model, shapes={"x": (2, 4)})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tflm_trained_lstm", "tflm_trained_lstm_int8", "tflm_keyword_scrambled"])
def test_real_models_with_state_run_at_batch_2(models, name):
    path = models / f"tflite/{name}.tflite"
    (spec,) = (single := strop.Session(path)).inputs
    x = np.random.default_rng(0).uniform(0, 100, (2, *spec.shape[1:])).astype(spec.dtype)
    double = strop.Session(path, shapes={spec.name: x.shape})
    np.testing.assert_allclose(double(x), np.concatenate([single.clone()(row[None]) for row in x]), atol=1e-5)
    with pytest.raises(strop.InputError, match=r"the constant shape of the state '.*' fixes the batch at 1, got 2"):
        strop.Session(path, shapes={spec.name: ("n", *x.shape[1:])}, backend="reference")(x)


@pytest.mark.parametrize("name", ["dtln_1", "dtln_quant_1"])
def test_a_real_lstm_of_one_step_runs_at_batch_2(models, name):
    """Its converter dropped the transposes between batch and time, since both were 1."""
    single = strop.Session(path := models / f"tflite/{name}.tflite", backend="reference")
    feeds = {x.name: np.random.default_rng(0).random((2, *x.shape[1:]), np.float32) for x in single.inputs}
    both = strop.Session(path, shapes={key: x.shape for key, x in feeds.items()}, backend="reference").run(feeds)
    each = [single.run({key: x[i : i + 1] for key, x in feeds.items()}) for i in range(2)]
    for key, got in both.items():
        np.testing.assert_allclose(got, np.concatenate([results[key] for results in each]), atol=1e-4)

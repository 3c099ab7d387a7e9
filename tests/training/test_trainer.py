import json
import signal
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import strop
from strop import InputError, ModelError, Trainer, UnsupportedError
from strop.ops.gradients import FilterGradient
from strop.ops.spatial import ConvTranspose
from strop.training import graphs
from strop.training.losses import Target
from tests.formats.models import model_bytes
from tests.training.cases import CASES
from tests.training.models import batch, classifier

X, LABELS = batch()
ALL = ["conv.weight", "norm.weight", "norm.bias", "fc.weight", "fc.bias"]


def quick(model=None, **options):
    return Trainer(model or classifier(), backend="reference", **options)


def names(trainer):
    return [spec.name for spec in trainer.parameters]


def saved_bytes(trainer, folder):
    trainer.save(path := folder / "state.safetensors")
    return path.read_bytes()


@pytest.fixture(scope="module")
def native():
    return Trainer(classifier(), learning_rate=0.05, threads=2)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite", ".circle"])
def test_what_is_learnt_is_saved(native, suffix, tmp_path):
    for seed in range(30):
        native.step(*batch(3 + seed % 5, seed))
    strop.save(native.graph(), path := tmp_path / f"tuned{suffix}")
    scores = strop.Session(path, backend="reference")(X)
    assert scores.argmax(1).tolist() == LABELS.tolist()
    np.testing.assert_allclose(scores, native.run({"x": X})["y"], atol=1e-5)


def test_a_tuned_graph_has_the_same_parameters(native):
    again = quick(native.graph())
    assert again.parameters == native.parameters
    np.testing.assert_equal(again.weights(), native.weights())


def test_all_but_the_statistics_are_trained_unless_patterns_choose():
    assert sorted(names(quick())) == sorted(ALL)
    assert names(quick(parameters=["fc*", "norm.*"])) == ["norm.weight", "norm.bias", "fc.weight", "fc.bias"]
    with pytest.raises(InputError, match=r"matches 'norm.mean'.*'norm.weight'"):
        quick(parameters="norm.mean")
    trainer = quick(parameters=["fc.bias"])
    before = quick(trainer.graph()).weights()
    trainer.step(X, LABELS)
    assert [name for name, x in quick(trainer.graph()).weights().items() if (x != before[name]).any()] == ["fc.bias"]


@pytest.mark.parametrize(("patterns", "expected"), [(["fc*"], set()), (["conv*"], {FilterGradient})])
def test_frozen_layers_cost_no_backward_work(patterns, expected):
    trainer = quick(parameters=patterns)
    targets = [Target(None, LABELS.dtype, LABELS.shape)]
    graph = graphs.gradient_graph(trainer._model.for_training({}), names(trainer), "cross_entropy", targets)
    assert {type(node.op) for node in graph.nodes} & {FilterGradient, ConvTranspose} == expected
    assert any(node.op.name == "Reduce" and node.op.combine == "min" for node in graph.nodes) == bool(expected)


def test_gradients_change_nothing(tmp_path):
    before = saved_bytes(trainer := quick(), tmp_path)
    assert trainer.gradients(X, LABELS)["conv.weight"].shape == (8, 3, 3, 3)
    assert saved_bytes(trainer, tmp_path) == before


def test_a_step_that_is_not_finite_or_fails_changes_nothing(native, tmp_path):
    native.step(X, LABELS)
    before = saved_bytes(native, tmp_path)
    with pytest.warns(RuntimeWarning, match="the loss is nan, so this step has changed nothing"):
        assert np.isnan(native.step(X * np.float32("nan"), LABELS))
    with pytest.raises(InputError, match="a class index must be from 0 to 2"):
        native.step(X, LABELS - 1)
    assert saved_bytes(native, tmp_path) == before


def test_a_finite_loss_may_have_an_infinite_gradient(tmp_path):
    b = strop.GraphBuilder()
    b.output("y", b.map("sqrt", b.weights([0.0, 4.0], name="w")) * b.input("x", [2]) + b.random_uniform([2]))
    before = saved_bytes(trainer := quick(b.graph(), loss="mse"), tmp_path)
    with pytest.warns(RuntimeWarning, match="a gradient is not finite"):
        assert np.isfinite(trainer.step([1, 1], [5, 5]))
    assert saved_bytes(trainer, tmp_path) == before


@pytest.mark.skipif(sys.platform == "win32", reason="it needs an interval timer")
def test_an_interrupt_leaves_whole_steps():
    """Every weight has the same gradient, so they stay equal unless a step is cut in two."""
    b = strop.GraphBuilder()
    b.output("y", b.add_n([b.weights(np.zeros(1 << 18)) for _ in range(6)]) * b.input("x", [1]))
    trainer = Trainer(b.graph(), loss=lambda b, y, t: b.sum(y), optimizer="sgd", learning_rate=1, threads=1)
    trainer.step([1], [0])
    old = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                while True:
                    trainer.step([1], [0])
            assert all((x == -trainer.steps).all() for x in trainer.weights().values())
    finally:
        signal.signal(signal.SIGALRM, old)


@pytest.mark.parametrize("options", [{"optimizer": "adamw"}, {"optimizer": "sgd", "momentum": 0.9}], ids=str)
def test_a_checkpoint_goes_on_exactly(options, tmp_path):
    """With dropout and a variable, and after the rate has changed."""
    b = strop.GraphBuilder()
    b.variable("last", b.constant(np.zeros((6, 3), np.float32)))
    x = b.flatten(b.input("x", X.shape))
    y = b.dense(b.where(b.random_uniform(x.shape) > 0.5, x, 0), np.zeros((3, 192))) + b.read("last") / 2
    b.assign("last", y)
    b.output("y", y)
    first, path = quick(b.graph(), learning_rate=0.1, **options), tmp_path / "run.safetensors"
    for _ in range(3):
        first.step(X, LABELS)
    first.learning_rate, first.notes = 0.03, {"epoch": 4}
    first.save(path)
    second = quick(b.graph(), learning_rate=0.1, checkpoint=path, **options)
    assert (second.steps, second.notes) == (3, {"epoch": 4})
    assert [first.step(X, LABELS) for _ in range(3)] == [second.step(X, LABELS) for _ in range(3)]
    assert quick(b.graph(), learning_rate=0.5, checkpoint=path, **options).learning_rate == 0.5


def test_the_first_version_of_the_format(tmp_path):
    """It is written here by the safetensors library, as a strop of that time wrote it. It must always open."""
    from blake3 import blake3

    b = strop.GraphBuilder()
    b.output("y", b.dense(b.input("x", [1, 2]), b.weights(np.zeros((3, 2)), name="w")))
    w = np.arange(6, dtype=np.float32).reshape(3, 2)
    tensors = {"optimizer/exp_avg/w": w + 1, "optimizer/exp_avg_sq/w": w + 2, "optimizer/steps": np.array(7)}
    tensors["parameters/w"] = w
    settings = {"version": 1, "digest": blake3(b"".join(x.tobytes() for x in tensors.values())).hexdigest()}
    settings |= {"optimizer": "adamw", "first_learning_rate": 1e-3, "learning_rate": 0.5, "notes": {"a": 1}}
    save_file(tensors, path := tmp_path / "old.safetensors", {"strop.checkpoint": json.dumps(settings)})
    quick(b.graph(), checkpoint=path).save(path)
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["strop.checkpoint"]) == settings
        np.testing.assert_equal({name: file.get_tensor(name) for name in file.keys()}, tensors)  # noqa: SIM118


def test_checkpoints_that_do_not_suit(tmp_path):
    data, path = saved_bytes(quick(), tmp_path), tmp_path / "state.safetensors"
    for options, message in [
        ({"optimizer": "sgd"}, "with the optimizer 'adamw'"),
        ({"parameters": ["fc*"]}, "has 'parameters/norm"),
    ]:
        with pytest.raises(InputError, match=message):
            quick(checkpoint=path, **options)
    with pytest.raises(InputError, match=r"another model: .* is float32\[3, 8\] there"):
        quick(classifier(4), checkpoint=path)
    for changed, error, message in [
        (data[:-1], ModelError, "cut short"),
        (data[:-1] + bytes([data[-1] ^ 1]), ModelError, "damaged"),
        (data.replace(b'version\\": 1', b'version\\": 2'), UnsupportedError, "needs a newer strop"),
        (data.replace(b"strop.checkpoint", b"other.checkpoint"), ModelError, "not a checkpoint"),
        (b"", ModelError, "not a safetensors file"),
    ]:
        path.write_bytes(changed)
        with pytest.raises(error, match=message):
            quick(checkpoint=path)


def test_a_save_that_fails_leaves_the_older_checkpoint(tmp_path, monkeypatch):
    before = saved_bytes(trainer := quick(), tmp_path)
    trainer.step(X, LABELS)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="No space left"):
        saved_bytes(trainer, tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_targets_by_output():
    model = model_bytes(
        "(float[n, 2] x) => (float[n, 2] a, float[n, 1] b) { a = MatMul(x, u) b = MatMul(x, v) }",
        u=np.eye(2, dtype="f"),
        v=np.ones((2, 1), "f"),
    )
    trainer, x = quick(model, loss="mse", learning_rate=0), np.array([[1, 2]], np.float32)
    assert trainer.step(x, {"b": [1]}) == 4
    assert trainer.step(x, {"a": [[0, 0]], "b": [[1]]}) == 2.5 + 4
    assert not trainer.gradients(x, {"b": [1]})["u"].any()
    with pytest.raises(InputError, match="a dict by output"):
        trainer.step(x, [1])
    with pytest.raises(InputError, match="target for 'c'"):
        trainer.step(x, {"c": [1]})
    custom = quick(model, loss=lambda b, outputs, targets: outputs["a"] * outputs["b"] * targets["a"])
    assert custom.step(x, {"a": np.array([[2.0, 0]])}) == 3


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (LABELS[:4], "'target' has n = 4"),
        (np.eye(3, dtype=int)[LABELS], "give class indices, or floats"),
        (LABELS.astype(np.float32), r"must have shape \[n, 3\]"),
        (["a"] * 6, "an array of numbers"),
    ],
)
def test_targets_that_do_not_suit(target, message):
    with pytest.raises(InputError, match=message):
        quick().step(X, target)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "hinge"},
        {"optimizer": "lion"},
        {"momentum": 0.9},
        {"betas": (0.9, 1)},
        {"learning_rate": float("nan")},
        {"parameters": []},
        {"rate_factors": {"head*": 2}},
        {"checkpoint": "missing.safetensors"},
    ],
    ids=str,
)
def test_options_that_are_wrong(options):
    with pytest.raises(InputError):
        quick(**options)


def test_a_loop_of_unknown_length_may_only_be_frozen():
    b = strop.GraphBuilder()
    (x,) = b.while_loop(lambda x: b.sum(x) < 9, lambda x: [x * 2], [b.input("x", [2]) * b.weights([1.0, 1], name="w")])
    b.output("y", x * b.weights([1.0, 1], name="after"))
    with pytest.raises(UnsupportedError, match="only if its length is known"):
        quick(b.graph(), loss="mse").step([1, 1], [0, 0])
    assert quick(b.graph(), loss="mse", parameters=["after"]).gradients([1, 1], [0, 0])["after"].tolist() == [64, 64]


def test_a_gradient_passes_through_frozen_quantized_layers(backend):
    """It is near that of the same layers in floats, and is zero where they saturate."""
    random = np.random.default_rng(0)
    w, x, target = (random.uniform(-1, 1, shape).astype(np.float32) for shape in [(4, 5), (9, 4), (9, 5)])

    def gradient(quantized):
        b = strop.GraphBuilder()
        y, q = b.input("x", x.shape) * b.weights([1.0, 1, 1, 1000], name="gain"), b.quantization(1 / 127)
        if quantized:
            y = b.quantize(y, "int8", q) @ b.constant(q.quantize(w, np.dtype("int8")), quantization=q)
        b.output("y", b.quantize(y, "int8", b.quantization(4 / 127)) if quantized else b.clip(y, -1, 1) @ w)
        return Trainer(b.graph(), loss="mse", backend=backend).gradients(x, target)["gain"]

    np.testing.assert_allclose(gradient(True), gradient(False), atol=0.005)
    assert gradient(True)[3] == 0


def test_no_gradient_is_lost_in_a_dynamically_quantized_layer():
    text = """(float[1, 2] x) => (float[1, 2] y) { a = Mul(x, gain) q, s, z = DynamicQuantizeLinear(a)
        p = MatMulInteger(q, w, z) f = Cast<to = 1>(p) t = Mul(f, s) y = Add(t, bias) }"""
    model = model_bytes(text, gain=np.ones(2, "f"), w=np.eye(2, dtype=np.int8), bias=np.zeros(2, "f"))
    with pytest.raises(UnsupportedError, match=r"\(MatMulInteger\): no gradient passes"):
        quick(model, loss="mse").step([[1, 2]], [[0, 0]])
    found = quick(model, loss="mse", parameters=["bias"]).gradients([[1, 2]], [[0, 0]])
    np.testing.assert_allclose(found["bias"], [1, 2], atol=0.01)


def test_float16_weights_are_trained_in_float32():
    model = model_bytes("(float16[1, 2] x) => (float16[1, 2] y) { y = MatMul(x, w) }", w=np.ones((2, 2), np.float16))
    trainer = quick(model, loss="mse", optimizer="sgd", learning_rate=1e-4)
    for _ in range(20):  # each is too small for float16
        trainer.step(np.ones((1, 2), np.float16), [[0, 0]])
    assert trainer.weights()["w"] == pytest.approx(0.996, abs=1e-4)
    y = strop.Session(trainer.graph(), backend="reference")(np.ones((1, 2), np.float16))
    assert (y.dtype, y[0, 0]) == (np.float16, np.float16(1.992))


def test_constants_that_are_not_weights():
    text = """(float[1, 1, 2, 2] x) => (float[1, 1] y) { r = Resize(x, , scales) f = Flatten(r) m = Add(f, mask)
        s = Softmax(m) p = MatMul(s, w) q = Add(p, bias) h = Mul(q, half) y = Mul(h, one) }"""
    constants = {
        "scales": [1, 1, 2, 2],
        "mask": [0] * 15 + [-1e9],
        "w": np.ones((16, 1)),
        "bias": [0],
        "half": 0.5,
        "one": [1],
    }
    model = model_bytes(text, **{name: np.float32(x) for name, x in constants.items()})
    assert names(quick(model)) == names(quick(model, parameters=["*"])) == ["w", "bias"]
    assert names(quick(model, parameters=["half"])) == ["half"]


def test_the_axis_of_the_classes_is_never_guessed():
    def loss(shape, target):
        b = strop.GraphBuilder()
        b.output("y", b.input("x", shape) * b.weights(np.ones(shape[1:])))
        return quick(b.graph()).step(np.zeros(shape, np.float32), target)

    assert loss([2, 3, 4, 5], np.zeros((2, 4, 5), int)) == pytest.approx(np.log(3))
    assert loss([2, 3, 4, 5], np.zeros((2, 3, 4), int)) == pytest.approx(np.log(5))
    assert loss([2, 3, 1, 1], [0, 2]) == pytest.approx(np.log(3))
    with pytest.raises(InputError, match="unclear which axis"):
        loss([2, 3, 3], np.zeros((2, 3), int))
    with pytest.raises(InputError, match="use binary_cross_entropy"):
        loss([2, 1], [0, 0])


def test_a_recurrent_layer_costs_no_more_than_its_length():
    """Each iteration adds its row to the gradient of the whole sequence, and does not go over all of that."""
    case = CASES["gru"]
    graph, _ = case.graph(case.weights(), "float32")
    trainer = quick(graph, loss="mse")
    targets = [Target(None, np.dtype("float32"), (3, 2, 3))]
    graph = graphs.gradient_graph(trainer._model.for_training({}), names(trainer), "mse", targets)
    *_, backward = (node.op for node in graph.nodes if node.op.name == "Loop")
    (length,) = graph.parameters[0].shape[:1]
    assert [node.op.name for node in backward.body.nodes if length in node.outputs[0].shape] == ["ScatterND"]


def test_float_weights_that_the_model_quantizes_are_trained_through_the_rounding(backend):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        a = QuantizeLinear(x, scale, zero) b = DequantizeLinear(a, scale, zero)
        q = QuantizeLinear<axis = 1>(w, scales, zeros) v = DequantizeLinear<axis = 1>(q, scales, zeros)
        y = MatMul(b, v) }"""
    constants = {"w": np.eye(2, dtype="f"), "scale": np.float32(0.25), "scales": np.float32([0.5, 0.25])}
    model = model_bytes(text, zero=np.int8(0), zeros=np.zeros(2, np.int8), **constants)
    trainer = Trainer(model, loss="mse", optimizer="sgd", learning_rate=0.4, backend=backend)
    assert trainer.step([[1, 2]], [[0, 0]]) == 2.5
    np.testing.assert_allclose(trainer.weights()["w"], [[0.6, -0.8], [-0.8, -0.6]], atol=1e-6)
    assert strop.Session(trainer.graph(), backend=backend)([[1, 2]]).tolist() == [[-1.5, -1.75]]


def test_a_large_float16_matrix_that_is_used_twice():
    """The builder keeps such a one narrow, by ways of its own."""
    w = np.random.default_rng(0).standard_normal((512, 512)).astype(np.float16) / 16
    text = (
        "(float[1, 512] x) => (float[1, 512] y) { f = Cast<to = 1>(w) t = Transpose(f) d = Add(f, t) y = MatMul(x, d) }"
    )
    x = np.ones((1, 512), np.float32)
    by_sum = x.T @ (x @ (w.astype("f") + w.T)) / 256
    np.testing.assert_allclose(
        quick(model_bytes(text, w=w), loss="mse").gradients(x, 0 * x)["w"], by_sum + by_sum.T, atol=1e-5
    )


def test_a_step_comes_from_the_cache_whatever_the_weights_are(tmp_path, monkeypatch):
    def trainer(start):
        b = strop.GraphBuilder()
        b.output("y", b.input("x", [1]) * b.weights(np.full(1 << 18, start)))
        return Trainer(b.graph(), loss="mse", cache=tmp_path)

    target = np.zeros(1 << 18)
    assert trainer(2).step([1], target) == 4
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1 << 18
    monkeypatch.delattr("strop.session.compiling.for_this_cpu")
    assert trainer(3).step([1], target) == 9


def test_some_parameters_may_have_another_rate():
    trainer = quick(optimizer="sgd", learning_rate=0.1, rate_factors={"fc*": 10, "fc.bias": 0})
    before, gradients = trainer.weights(), trainer.gradients(X, LABELS)
    trainer.step(X, LABELS)
    for name, rate in {"conv.weight": 0.1, "fc.weight": 1, "fc.bias": 0}.items():
        np.testing.assert_allclose(trainer.weights()[name], before[name] - rate * gradients[name], atol=1e-6)

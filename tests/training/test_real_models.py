"""Real files of every format: their own names and layouts, and gradients that predict what a change of them does."""

import numpy as np
import pytest

import strop
from strop.inputs.feeds import made_up

MODELS = [
    "tflite/mlperf_resnet8_fp32.tflite",
    "tflite/dtln_1.tflite",
    "onnx/tengine_mnist.onnx",
    "onnx/silero_vad.onnx",
    "caffe/mtcnn_det3.caffemodel",
    "openvino/landmarks-regression-retail-0009_v10_fp16.xml",
    "tmfile/resnet18-cifar10-nosoftmax.tmfile",
]


@pytest.mark.parametrize("name", MODELS)
def test_a_small_step_lowers_the_loss_by_what_the_gradient_says(models, name):
    trainer = strop.Trainer(models / name, loss="mse", optimizer="sgd", backend="reference")
    feeds = {spec.name: made_up(spec).array for spec in trainer.inputs}
    if "silero" in name:
        feeds = {"input": feeds["input"].repeat(3, 1)[:, :576], "state": feeds["state"][:, :1], "sr": np.array(16000)}
    output, y = next(iter(trainer.run(feeds).items()))
    targets = {output: np.random.default_rng(0).random(y.shape)}
    before, gradients = trainer.weights(), trainer.gradients(feeds, targets)
    slope = sum(np.square(x, dtype=float).sum() for x in gradients.values())
    loss = np.mean((y - targets[output]) ** 2)
    trainer.learning_rate = 1e-3 * loss / slope
    assert trainer.step(feeds, targets) == pytest.approx(loss, rel=1e-4)
    assert 1 - np.mean((trainer.run(feeds)[output] - targets[output]) ** 2) / loss == pytest.approx(1e-3, rel=0.05)
    for key, x in trainer.weights().items():
        np.testing.assert_allclose(x, before[key] - trainer.learning_rate * gradients[key], rtol=1e-5, atol=1e-9)


def test_the_parameters_have_the_names_and_layouts_that_litert_shows(models):
    from ai_edge_litert.interpreter import Interpreter

    path = models / "tflite/mlperf_resnet8_fp32.tflite"
    interpreter = Interpreter(str(path))
    tensors = {x["name"]: x["index"] for x in interpreter.get_tensor_details()}
    weights = strop.Trainer(path).weights()
    assert len(weights) == 20
    np.testing.assert_equal(weights, {name: interpreter.get_tensor(tensors[name]) for name in weights})

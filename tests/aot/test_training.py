"""An exported training step, on each kind of device."""

import numpy as np
import pytest

import strop
from strop.cli import main
from tests.aot.devices import DEVICES, HERE, assert_stands_alone
from tests.training.models import batch, classifier

STEPS, RATE = 20, 0.02


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The model's file, and the losses and the scores that a Trainer gets from it."""
    strop.save(classifier(batch=1), path := tmp_path_factory.mktemp("model") / "model.tflite")
    trainer, (x, labels) = strop.Trainer(path, optimizer="adam", learning_rate=RATE, backend="reference"), batch()
    return path, [trainer.step(x, labels) for _ in range(STEPS)], trainer.run(x[:1])["y"]


@pytest.mark.parametrize(
    "name", ["host", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cortex-a53", "cortex-m4"))]
)
def test_a_step_follows_the_trainer_and_the_model_then_has_its_weights(name, trained, tmp_path):
    (path, expected, scores), device = trained, DEVICES[name]
    device.require()
    options = ["--target", device.target, *(["--cpu", device.cpu] if device.cpu else [])]
    assert main(["export", str(path), "-o", str(tmp_path), "--train", "--optimizer", "adam", *options]) == 0
    assert_stands_alone(tmp_path / "net.o")
    assert "#define NET_SIZES 0" in (tmp_path / "net.h").read_text()  # the model keeps the file's batch of one
    device.build(tmp_path, HERE / "train.c", program="train")
    for file, array in zip(("x", "labels"), batch(), strict=True):
        array.tofile(tmp_path / file)
    losses = list(map(float, device.run(tmp_path, str(STEPS), "6", str(RATE), program="train").split()))
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert losses[-1] < losses[0] / 2
    np.testing.assert_allclose(np.fromfile(tmp_path / "y", np.float32), scores[0], atol=1e-3)


def test_training_options_need_the_flag(trained, tmp_path, capsys):
    assert main(["export", str(trained[0]), "-o", str(tmp_path), "--weight-decay", "0"]) == 2
    assert "--weight-decay: it needs --train" in capsys.readouterr().err

"""Damaged files end in a clean error, or load and give the same results on both back ends."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("resource", reason="a campaign forks, and sets limits on its child")

from tests.campaigns import seeds
from tests.mutations.campaign import assert_survives
from tests.required import require

FORMATS = ["onnx", "ort", "tflite", "caffe", "openvino", "tengine"]
FORMATS += [
    pytest.param(name, marks=pytest.mark.slow) for name in ("onnx_suite", "circle", "gguf", "safetensors", "genai")
]


@pytest.mark.parametrize("name", FORMATS)
@seeds(200, 4000, batch=2000)
def test_mutants(name, batch):
    assert_survives(name, batch)


@pytest.mark.slow
@seeds(200, 4000, batch=2000)
def test_mutants_of_what_pytorch_writes(batch):
    require("python-zoo")
    assert_survives("pytorch", batch)


_FAULTY_READER = """
import itertools, os, numpy, strop
from tests.mutations import campaign, mutants, trial

def nameless():
    raise strop.ModelError("damaged")

faults = [os.abort, lambda: [n for n in itertools.count() if n < 0], [].pop, lambda: numpy.log(0.0), nameless,
          lambda: numpy.ones(trial.LOAD_BYTES + (1 << 20), "u1").size and None]
trial.LOAD_SECONDS, trial.LOAD_BYTES = 0.5, 20 << 20
campaign.mutant_of = lambda name, seed: mutants.Mutant({"mutant": bytes([seed])})
trial.read = lambda file: faults[file.data[0]]()
print(*campaign.campaign("faulty", range(len(faults)), 0)[1], sep="\\n")
"""


@pytest.mark.slow
def test_a_campaign_sees_each_kind_of_failure():
    command = [sys.executable, "-c", _FAULTY_READER]
    kinds = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    expected = ["SIGABRT", "Overdue", "IndexError", "RuntimeWarning", "without the file's name", "too much memory"]
    assert [word in kind for word, kind in zip(expected, kinds, strict=True)] == [True] * len(expected)

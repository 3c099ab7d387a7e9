"""Small models, and a way to look at a fresh process."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest

import strop
from strop.builder import GraphBuilder
from strop.builder.control import Step
from tests.formats.models import model

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's own interfaces")
WEIGHTS = np.random.default_rng(0).standard_normal([64, 64]).astype(np.float32)


def rows(count):
    return np.random.default_rng(count).standard_normal([count, 64]).astype(np.float32)


def dense_model(weights=WEIGHTS):
    return model("(float[n, 64] x) => (float[n, 64] y) { product = MatMul(x, w) y = Relu(product) }", w=weights)


def with_side_file(path, weights):
    path.with_name("weights.bin").unlink(missing_ok=True)
    onnx.save(dense_model(weights), path, save_as_external_data=True, location="weights.bin")


def assert_dense(session, count=5, weights=WEIGHTS):
    np.testing.assert_allclose(session(rows(count)), np.maximum(rows(count) @ weights, 0), atol=1e-4)


def counter():
    """Counts its runs, each of which first loops `trips` times."""
    b = GraphBuilder()
    (trips,) = b.dims(b.input("trips", [], "int64"))
    (work,) = b.loop(lambda i, x: Step([b.softmax(x @ WEIGHTS)]), [b.constant(rows(64))], limit=trips)
    b.variable("runs", b.tensor(0))
    b.assign("runs", b.read("runs") + 1)
    b.output("runs", b.read("runs"))
    b.output("work", work)
    return b.graph()


def hits(path, **options):
    """Whether each of two sessions in a row came from the cache."""
    return [strop.Session(path, **options).from_cache for _ in range(2)]


def in_new_process(script, *arguments, emulator=(), timeout=120):
    """The `result` that the script leaves. It has `sys`, `np` and `strop`."""
    text = f"import json, sys, numpy as np, strop\n{textwrap.dedent(script)}\nprint(json.dumps(result))"
    command = [*emulator, sys.executable, "-c", text, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=timeout).stdout)

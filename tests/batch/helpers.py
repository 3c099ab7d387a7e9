"""Small jobs, in the folder that the `shell` fixture makes current."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import strop
from strop.batch.worker import Worker
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.cli import main
from tests.formats.models import model_bytes

EXAMPLES = Path(__file__).parents[2] / "examples"
DOUBLING = "(float[n, 3] x) => (float[n, 3] y) { y = Add(x, x) }"
WEIGHTS = np.random.default_rng(0).standard_normal([64, 64]).astype(np.float32)


def write_model(text=DOUBLING, **constants):
    Path("m.onnx").write_bytes(model_bytes(text, **constants))


def write_arrays(arrays, folder="in"):
    Path(folder).mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        np.save(f"{folder}/{number:03}.npy", array)


def write_table(path="in.parquet", **columns):
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=50)


def triples(count):
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


def batch(*options, inputs="in", out="out", model="m.onnx", backend="reference"):
    """The columns that the job leaves."""
    assert main(["batch", str(model), inputs, "-o", out, "--backend", backend, *options]) == 0
    return pq.read_table(out).to_pydict()


def assert_same_rows(found, expected):
    """The last bits of a product depend on the row's place in its batch, and so on how a job was cut into chunks."""
    assert found | {"y": None} == expected | {"y": None}
    np.testing.assert_allclose(found["y"], expected["y"], rtol=1e-4, atol=1e-7)


def failures(out="out"):
    return [json.loads(line) for line in Path(out, "_failures.jsonl").read_text().splitlines()]


def write_slow_job(count, trips):
    """Rows that each take a while, with a result that tells them apart. The first of every hundred is bad."""
    b = GraphBuilder()
    x = b.input("x", ["n", 64], "float32")
    (work,) = b.loop(lambda i, state: Step([b.softmax(state @ WEIGHTS + x)]), [x], limit=trips)
    b.output("y", work)
    strop.save(b.graph(), "m.onnx")
    rows = np.random.default_rng(1).standard_normal([count, 64]).astype(np.float32)
    write_table(id=np.arange(count), x=[row if at % 100 else None for at, row in enumerate(rows)])
    return [at for at in range(count) if at % 100]


def start(*options, **settings):
    """A job in a process of its own. It saves every few rows, however fast the machine is."""
    script = (
        "from strop.batch import job, store; from strop.cli import main\n"
        "store._PART_BYTES, job._CHUNK_ROWS = 1, 50; raise SystemExit(main())"
    )
    command = [sys.executable, "-c", script, "batch", "m.onnx", "in.parquet", "-o", "out", *options]
    return subprocess.Popen(
        command, env=os.environ | settings, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


class DeadlyWorker(Worker):
    """Ends its process, as the kernel does with one that takes too much memory."""

    def process(self, chunk):
        deadly = json.loads(os.environ["DEADLY"])
        if deadly["at_opening"] or set(deadly["rows"]) & set(chunk.table["row"].to_pylist()):
            with Path(deadly["log"]).open("a") as log:
                log.write("x")
            os._exit(1)
        return super().process(chunk)


def saved_rows(out="out"):
    return sum(pq.read_metadata(part).num_rows for part in Path(out).glob("part-*.parquet"))


def wait_for(condition, process=None):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert process is None or process.poll() is None, "the process ended too soon"
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value

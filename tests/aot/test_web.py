"""The JavaScript loader, and the example page in a browser."""

import functools
import http.server
import re
import shutil
import threading
from pathlib import Path

import pytest

import strop
from tests.aot import graphs
from tests.aot.devices import shell
from tests.required import require

EXAMPLES = Path(__file__).parents[2] / "examples"

LOADER = """
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { load } from "./net.mjs";

const [model, other] = [await load(), await load(readFileSync("net.wasm"))];
const feeds = (n, at) => ({ x: { data: new Float32Array(n).fill(2), shape: [n] }, index: BigInt64Array.of(at) });
const first = model.run(feeds(3, 0n));
assert.deepEqual(model.run(feeds(900000, 1n)).positions.shape, [900000, 1]);
assert.deepEqual([...first.positions.data, ...first.runs.data], [0n, 1n, 2n, 11]);
assert.throws(() => model.run(feeds(3, 3n)), /'lookup'/);
assert.throws(() => model.run({ ...feeds(3, 0n), x: new Float32Array(3) }), /"x" must be given with a shape/);
assert.throws(() => model.run({ ...feeds(3, 0n), x: { data: new Float32Array(2), shape: [3] } }), /2 elements/);
assert.throws(() => model.run({ ...feeds(3, 0n), index: Int32Array.of(0) }), /must be a BigInt64Array/);
assert.throws(() => model.run({}), /"x" must be a Float32Array/);
assert.equal(model.run(feeds(3, 0n)).runs.data[0], 13);
assert.equal(other.run(feeds(3, 0n)).runs.data[0], 11);
model.reset();
assert.equal(model.run(feeds(3, 0n)).runs.data[0], 11);
console.log("passed");
"""


def test_the_loader_keeps_state_grows_and_checks_inputs(tmp_path):
    require("node")
    strop.export(graphs.selecting(), tmp_path, target="wasm32")
    (tmp_path / "test.mjs").write_text(LOADER)
    assert shell("node", "test.mjs", cwd=tmp_path) == "passed\n"


@pytest.mark.slow
def test_the_page_classifies_a_picture(tmp_path):
    require("chromium")
    site = shutil.copytree(EXAMPLES, tmp_path / "site", ignore=shutil.ignore_patterns("wasm"))
    strop.export(EXAMPLES / "digits.onnx", site / "wasm", target="wasm32")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page = shell(
                *("chromium", "--headless", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"),
                "--no-sandbox",  # it cannot start as root otherwise
                *("--disable-background-networking", "--no-proxy-server"),
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                *("--virtual-time-budget=60000", "--dump-dom", f"http://127.0.0.1:{server.server_port}/classify.html"),
            )
        finally:
            server.shutdown()
    assert re.search(r'role="status">(.*?)<', page)[1] == "It is a seven."
    assert float(re.search(r"<li>seven: ([\d.]+)%", page)[1]) > 90

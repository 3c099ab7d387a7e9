"""A headless Chromium with WebGPU, which runs scripts one after another. Its adapter is its own software one."""

import base64
import contextlib
import functools
import http.server
import itertools
import json
import os
import queue
import signal
import subprocess
import threading
from unittest import mock

import numpy as np

import strop
from strop.aot import webgpu
from strop.aot.texts import stored_type
from strop.runtime.feeds import as_input
from tests.required import require

_PAGE = """<!doctype html><script type="module">
while (true) {
  const script = await (await fetch("/next", { method: "POST" })).text();
  const outcome = await import(script).then((x) => ({ value: x.default }), (error) => ({ error: error.stack }));
  await fetch("/done", { method: "POST", body: JSON.stringify(outcome) });
}
</script>"""
_COMPILE = """
const device = await (await navigator.gpu.requestAdapter()).requestDevice(), complaints = [];
for (const [name, code] of Object.entries(shaders)) {
  const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
  complaints.push(...messages.map((x) => `${name}: ${x.message}: ${code.split("\\n")[x.lineNum - 1]}`));
}
device.destroy();
export default complaints;
"""
_OPTIONS = (
    *("--headless", "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-gpu-watchdog"),
    "--no-sandbox",  # it cannot start as root otherwise
    *("--disable-background-networking", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        if self.path == "/done":
            self.server.outcomes.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        answer = self.server.scripts.get() if self.path == "/next" else ""
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *arguments):
        pass


class Browser:
    def __init__(self, root, server):
        self._root, self._server, self._numbers = root, server, itertools.count()

    def folder(self):
        """A new one, which the browser can read."""
        (folder := self._root / str(next(self._numbers))).mkdir()
        return folder

    def run(self, folder, script):
        """The default export of a module that lies in such a folder."""
        (path := folder / f"script{next(self._numbers)}.mjs").write_text(script, encoding="utf-8")
        self._server.scripts.put(f"/{folder.name}/{path.name}")
        outcome = self._server.outcomes.get(timeout=900)
        assert "error" not in outcome, outcome["error"]
        return outcome.get("value")

    def complaints_about(self, shaders):
        """The compiler's errors and warnings. `shaders` are texts by name."""
        return self.run(self.folder(), f"const shaders = {json.dumps(shaders)};{_COMPILE}")


@contextlib.contextmanager
def opened(root):
    require("chromium")
    (root / "index.html").write_text(_PAGE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=root)) as server:
        server.scripts, server.outcomes = queue.Queue(), queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["chromium", *_OPTIONS, f"--user-data-dir={root / 'profile'}"]
        process = subprocess.Popen(
            [*command, f"http://127.0.0.1:{server.server_port}/"], stderr=subprocess.DEVNULL, start_new_session=True
        )
        try:
            yield Browser(root, server)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            server.shutdown()


_RUN = """
import { load } from "./net.mjs";

const here = (name) => new URL(name, import.meta.url);
const kinds = { int64: "BigInt64", uint64: "BigUint64", float32: "Float32", float64: "Float64" };
const arrayOf = (type) => globalThis[`${kinds[type] ?? type[0].toUpperCase() + type.slice(1)}Array`];
if (globalThis.loaded?.[0] !== here(".").href) {
  globalThis.loaded?.[1].device.destroy();
  globalThis.loaded = [here(".").href, await load()];
}
const model = globalThis.loaded[1], feeds = [];
for (const [i, [type, shape]] of INPUTS.entries()) {
  const bytes = await (await fetch(here(`${i}.raw`), { cache: "no-store" })).arrayBuffer();
  feeds.push([model.inputs[i].name, { data: new (arrayOf(type))(bytes), shape }]);
}
const encoded = ({ data, shape }) => [new Uint8Array(data.buffer).toBase64(), shape];
export default await model.run(Object.fromEntries(feeds)).then(
  (results) => model.outputs.map(({ name }) => encoded(results[name])),
  (error) => error.message,
);
"""


class InBrowser:
    """A Session's back end that runs the graph's export. The browser keeps the state, of the latest model only."""

    state, metadata, answers, overridable, devices = (), {}, (), (), ("gpu",)

    def __init__(self, browser, graph, precision):
        self.inputs, self.outputs, self._types = graph.inputs, graph.outputs, [x.type for x in graph.parameters]
        self._browser, self._folder = browser, browser.folder()
        with mock.patch.object(webgpu, "Encoded", wraps=webgpu.Encoded) as encoded:
            strop.export(graph, self._folder, target="webgpu", precision=precision)
        (self.program,) = encoded.call_args.args

    def run(self, given, state, cancel=None, out=None):
        arrays = [as_input(x.name, type_, y) for x, type_, y in zip(self.inputs, self._types, given, strict=True)]
        for i, array in enumerate(arrays):
            (self._folder / f"{i}.raw").write_bytes(array.tobytes())
        inputs = json.dumps([(stored_type(x.dtype).name, x.shape) for x in arrays])
        results = self._browser.run(self._folder, _RUN.replace("INPUTS", inputs))
        if isinstance(results, str):
            assert "the GPU" not in results, results  # which is no fault of the inputs
            raise strop.InputError(results)
        return [
            np.frombuffer(base64.b64decode(data), spec.dtype).reshape(shape)
            for spec, (data, shape) in zip(self.outputs, results, strict=True)
        ]

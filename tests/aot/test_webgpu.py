"""The target webgpu. Chromium compiles its shaders with Tint, which is stricter than the compiler of a Session."""

import contextlib
import functools
import json
import random
import re
import subprocess
import sys

import numpy as np
import pytest

import strop
from benchmarks import cases as real
from strop.aot.webgpu import encoding
from strop.backends.gpu.compiler import Generator
from strop.builder import GraphBuilder
from strop.builder.random import random_uniform
from strop.cli import main
from strop.runtime.gpu.limits import Limits
from strop.session.opening import Config
from tests.aot import browser as browsers
from tests.aot import graphs
from tests.aot.devices import shell
from tests.aot.test_manual import ROOT, blocks
from tests.aot.test_names import HOSTILE, INDEX, X, lookup
from tests.backends.cpu.kernels import cases, quantized, test_loops, test_quantized
from tests.backends.cpu.test_state import table_of
from tests.backends.gpu.test_properties import PROPERTIES
from tests.campaigns import seeds
from tests.required import require

CASES = {
    **PROPERTIES,
    **{f"quantized_{x}": functools.partial(test_quantized.test_the_same_bits, layer=x) for x in quantized.LAYERS},
    **{f"pad_{x}": functools.partial(test_loops.test_pad, mode=x) for x in ("constant", "reflect", "wrap")},
}
PRELUDE = """
import { load } from "./net.mjs";
const floats = (shape, value) => ({ data: new Float32Array(shape.reduce((a, b) => a * b)).fill(value), shape });
const message = (promise) => promise.then(() => "no error", (error) => error.message);
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with browsers.opened(tmp_path_factory.mktemp("site")) as opened:
        yield opened


@pytest.fixture
def in_browser(browser, monkeypatch):
    """Makes each native Session run its model's export. Gives those back ends."""
    opened, opening = [], Config.open

    def exporting(config, **options):
        if not config.native:
            return opening(config, **options)
        opened.append(browsers.InBrowser(browser, config.options.graph(config.source), config.placement.precision))
        return opened[-1], False

    monkeypatch.setattr(Config, "open", exporting)
    monkeypatch.setattr(cases, "guarded_runner", lambda session: None)
    return opened


def scripted(browser, graph, script):
    strop.export(graph, folder := browser.folder(), target="webgpu")
    return browser.run(folder, PRELUDE + script)


def error_of(session, *inputs):
    with pytest.raises(strop.InputError) as caught:
        session(*inputs)
    return str(caught.value)


def test_exporting_needs_neither_a_gpu_nor_llvm(tmp_path):
    strop.save(graphs.convolutional(), tmp_path / "model.onnx")
    program = (
        "import sys, strop; sys.modules.update(wgpu=None, llvmlite=None); strop.export(*sys.argv[1:], target='webgpu')"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.onnx", tmp_path / "out"], check=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["net.mjs", "net.webgpu"]


def test_the_command_halves_the_weights_with_float16(tmp_path, capsys):
    b = GraphBuilder()
    strop.save(graphs.built(b, y=b.input("x", [4, 64]) @ b.constant(graphs.noise(64, 64))), tmp_path / "model.onnx")
    command, sizes = ["export", str(tmp_path / "model.onnx"), "-o", str(tmp_path), "--target", "webgpu", "--json"], []
    for precision in ("float32", "float16"):
        assert main([*command, "--name", "dense", "--precision", precision]) == 0
        sizes.append(json.loads(capsys.readouterr().out)["weight_bytes"])
    assert sizes == [4 * 64 * 64, 2 * 64 * 64]
    assert '"dense.webgpu"' in (tmp_path / "dense.mjs").read_text()


def test_a_model_with_nodes_for_the_cpu_is_refused(tmp_path):
    b = GraphBuilder()
    x = b.input("x", ["n"]) * 2
    with b.at("node 1 'where' (NonZero)"):
        positions = b.nonzero(x)
    with pytest.raises(strop.UnsupportedError, match=r"cannot:\n  node 1 'where' \(NonZero\): data decides a size$"):
        strop.export(graphs.built(b, positions=positions), tmp_path, target="webgpu")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "native"}, "no CPU"),
        ({"shared": True}, "no shared libraries"),
        ({"precision": "int8"}, "'float32' or 'float16'"),
        ({"precision": "float16", "target": "wasm32"}, "Only webgpu"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, message, tmp_path):
    with pytest.raises(strop.InputError, match=message):
        strop.export(graphs.doubling(), tmp_path, **{"target": "webgpu", **options})


def test_the_loader_names_a_wrong_file_and_a_lack_of_webgpu(tmp_path):
    require("node")
    strop.export(graphs.doubling(), tmp_path, target="webgpu")
    strop.export(graphs.doubling([5]), tmp_path, target="webgpu", name="other")
    script = """
        import { readFileSync } from "node:fs";
        const sources = [readFileSync("other.webgpu"), readFileSync("net.webgpu").subarray(0, -1), undefined];
        for (const source of sources) console.log(await message(load(source)));
    """
    (tmp_path / "test.mjs").write_text(PRELUDE + script)
    other, short, whole = shell("node", "test.mjs", cwd=tmp_path).splitlines()
    assert "not the net.webgpu that was exported with net.mjs" in other
    assert "bytes, and should have" in short
    assert "there is no WebGPU" in whole


@pytest.mark.slow
def test_runs_take_turns_with_resets_and_own_their_inputs(browser):
    b = GraphBuilder()
    b.variable("total", b.constant(np.float32([10])))
    b.assign("total", total := b.read("total") + b.sum(x := b.input("x", ["n"])))
    script = """
        const file = await fetch(new URL("net.webgpu", import.meta.url));
        const [model, other] = [await load(), await load(await file.arrayBuffer())];
        const x = floats([3], 1), runs = [model.run({ x }), model.run({ x: floats([9000], 1) })];
        model.reset();
        runs.push(model.run({ x }), other.run({ x }));
        x.data.fill(7);
        const results = await Promise.all(runs);
        results[0].again.data[0] = 0;
        const errors = [undefined, x.data, { data: x.data, shape: [2] }].map((x) => message(model.run({ x })));
        export default [results.map((y) => [...y.total.data, y.x.data[2], ...y.x.shape]), await Promise.all(errors)];
    """
    results, errors = scripted(browser, graphs.built(b, total=total, again=total, x=x), script)
    assert results == [[13, 1, 3], [9013, 1, 9000], [13, 1, 3], [13, 1, 3]]
    for error, text in zip(errors, ["must be a Float32Array", "must be given with a shape", "3 elements"], strict=True):
        assert text in error


@pytest.mark.slow
def test_a_seed_repeats_random_numbers(browser):
    b = GraphBuilder()
    graph = graphs.built(b, y=random_uniform(b, [4]))
    script = """
        const model = await load(), draws = [];
        for (const seed of [1, null, 2, 1]) {
          if (seed) model.reset(seed);
          draws.push([...(await model.run({})).y.data]);
        }
        export default draws;
    """
    draws = scripted(browser, graph, script)
    assert draws[0] == draws[3]
    assert len({x for draw in draws for x in draw}) == 12


@pytest.mark.slow
def test_inputs_that_are_too_large_and_a_lost_device_are_errors(browser):
    b = GraphBuilder()
    x = b.input("x", ["n"])
    script = """
        const model = await load(), x = floats([3], 2);
        const large = await message(model.run({ x: floats([50000], 1) })), after = (await model.run({ x })).y.data[8];
        const running = message(model.run({ x }));
        model.device.destroy();
        export default [large, after, await running, await message(model.run({ x: floats([4], 1) }))];
    """
    large, after, *lost = scripted(browser, graphs.built(b, y=x[:, None] * x), script)
    assert "too large for the GPU: a tensor has 10000000000 bytes" in large
    assert after == 4
    assert [text.partition(":")[0] for text in lost] == ["the GPU was lost, and the model must be loaded again"] * 2


@pytest.mark.slow
def test_a_variable_outlives_a_failure_to_grow(browser):
    b = GraphBuilder()
    b.variable("all", b.constant(np.zeros(0, np.float32)))
    b.assign("all", every := b.concat([b.read("all"), b.input("x", ["n"])], 0))
    script = """
        const model = await load(), { device } = model, create = device.createBuffer.bind(device);
        await model.run({ x: floats([2], 1) });
        device.createBuffer = (options) => create({ ...options, size: 2 ** 50 });
        const error = await message(model.run({ x: floats([99], 2) }));
        device.createBuffer = create;
        export default [error, [...(await model.run({ x: floats([3], 3) })).y.data]];
    """
    error, values = scripted(browser, graphs.built(b, y=every * 2), script)
    assert error.startswith("the GPU's")
    assert values == [2, 2, 6, 6, 6]


@pytest.mark.slow
def test_names_stay_text_and_a_bad_index_has_a_sessions_message(in_browser, tmp_path):
    session, reference = (strop.Session(lookup(tmp_path, HOSTILE), backend=x) for x in ("native", "reference"))
    np.testing.assert_array_equal(session(X, INDEX), [[5, 6]])
    error = error_of(session, X, np.array([-(2**60) - 1]))
    assert error == error_of(reference, X, np.array([-(2**60) - 1]))
    assert "-1152921504606846977, for an axis of size 3" in error


@pytest.mark.slow
def test_a_guard_has_a_sessions_message(in_browser):
    b = GraphBuilder()
    graph = graphs.built(b, y=b.reshape(b.input("x", ["n"]), [-1, 3]) * 2)
    session, reference = (strop.Session(graph, backend=x) for x in ("native", "reference"))
    assert error_of(session, np.ones(7, np.float32)) == error_of(reference, np.ones(7, np.float32))
    assert session(np.ones(6, np.float32)).tolist() == [[2, 2, 2]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("most_work", [1 << 31, 1])
def test_a_failed_run_takes_its_rows_back(most_work, in_browser, monkeypatch):
    monkeypatch.setitem(encoding.MOST_WORK, "software", most_work)
    session, reference = (strop.Session(table_of(8), backend=x) for x in ("native", "reference"))
    rows, places = graphs.noise(8, 64), np.arange(8, dtype=np.int32)[:, None]
    np.testing.assert_array_equal(session(rows, places, 0), reference(rows, places, 0))
    for bad, at in (([1, 2, 1], 99), ([1, 99, 2], 0)):
        assert "out of range: 99" in error_of(session, rows[:3] + 1, np.int32(bad)[:, None], at)
        for row in (1, 2):
            np.testing.assert_array_equal(session(rows[:0], places[:0], row), reference(rows[:0], places[:0], row))


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 5])
def test_a_variable_grows(keep, in_browser):
    b = GraphBuilder()
    b.variable("keys", b.constant(np.zeros((2, 0, 3), np.float32)))
    keys = b.concat([b.read("keys"), b.input("new", [2, "t", 3])], 1)
    b.assign("keys", keys if keep is None else keys[:, -keep:])
    graph = graphs.built(b, y=b.gather(keys, b.input("at", [], "int64"), 0))
    session, reference = (strop.Session(graph, backend=x) for x in ("native", "reference"))
    for length in (3, 0, 1, 60, 1):
        new = graphs.noise(2, length, 3)
        assert "out of range" in error_of(session, new + 1, 7)
        np.testing.assert_array_equal(session(new, 1), reference(new, 1))


@pytest.mark.slow
def test_long_work_is_split_into_submissions(browser, monkeypatch):
    monkeypatch.setitem(encoding.MOST_WORK, "software", 100_000)
    script = """
        const model = await load(), data = Float32Array.from({ length: 200000 }, (_, i) => i), counts = [];
        const queue = model.device.queue, submit = queue.submit.bind(queue);
        queue.submit = (commands) => (counts[counts.length - 1]++, submit(commands));
        let wrong = 0;
        for (const n of [100, data.length]) {
          counts.push(0);
          const { y } = await model.run({ x: { data: data.subarray(0, n), shape: [n] } });
          wrong += n - y.data.filter((value, i) => value === 2 * i).length;
        }
        export default [wrong, ...counts];
    """
    wrong, short, long = scripted(browser, graphs.doubling(["n"]), script)
    assert (wrong, short) == (0, 1)
    assert long > 1


@pytest.mark.slow
def test_the_manuals_example(browser):
    (script,) = blocks("js")
    folder = browser.folder()
    assert main(["export", str(ROOT / "examples/digits.onnx"), "--target", "webgpu", "-o", str(folder)]) == 0
    got = browser.run(folder, f"const pixels = new Float32Array(64).fill(1);\n{script}export default [...data];")
    wanted = strop.Session(ROOT / "examples/digits.onnx", backend="reference")(np.ones((1, 1, 8, 8), np.float32))
    np.testing.assert_allclose(got, wanted[0], atol=1e-5)


@pytest.mark.slow
def test_float16(in_browser):
    graph, image = graphs.convolutional("n", 12), graphs.noise(2, 3, 12, 12)
    got, _ = strop.Session(graph, device="gpu", precision="float16")(image)
    assert 1e-5 < real.relative_error(got, graphs.reference(graph, image)[0]) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnx/tengine_mnist.onnx", "tflite/mlperf_kws_int8.tflite"])
def test_real_models(name, models, in_browser):
    case = real.recorded(models, name)
    session = strop.Session(case.path)
    feeds = {spec.name: x for spec, x in zip(session.inputs, case.inputs, strict=True)}
    assert case.fault(list(session.run(feeds).values())) is None


@pytest.mark.slow
@seeds(8, 150)
def test_a_kernels_property(seed, in_browser):
    """The next seed's case stands in for one that needs the CPU."""
    for attempt in range(seed, seed + 20):
        with contextlib.suppress(strop.UnsupportedError):
            CASES[random.Random(attempt).choice(sorted(CASES))](attempt)
            break
    assert in_browser


def shared_bytes(text):
    """Only a pipeline is checked for them, and making one is slow."""
    arrays = re.findall(r"var<workgroup> \w+: array<(?:vec(\d))?.*, (\d+)>", text)
    return sum(-(-int(lanes or 1) * int(count) // 4) * 16 for lanes, count in arrays)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_keeps_within_a_browsers_shared_memory(size):
    b = GraphBuilder()
    q, k, v = (b.input(name, [1, 2, "t", size]) for name in "qkv")
    assembly = Generator(Limits()).generate(graphs.built(b, y=b.softmax(q @ b.move_axis(k, 2, 3)) @ v)).assembly
    shaders = [x.shader for x in assembly.stages[0].dispatches if x.shader.name.startswith("attention")]
    assert 0 < max(shared_bytes(x.text) for x in shaders) <= 16384


class Generated(Exception):
    """Ends a property's test once its graph is known."""


@pytest.mark.slow
@seeds(2, 20)
def test_tint_accepts_the_shaders_of_every_property(seed, browser, monkeypatch):
    """Running them all would take ten times as long."""
    shaders, opening = {}, Config.open

    def generating(config, **options):
        if not config.native:
            return opening(config, **options)
        assembly = Generator(Limits(), halves=seed % 2 == 1).generate(config.options.graph(config.source)).assembly
        dispatches = [x for stage in (assembly.stages if assembly else ()) for x in stage.dispatches]
        raise Generated([y.shader for x in dispatches for y in (x, x.undo) if y])

    monkeypatch.setattr(Config, "open", generating)
    for name, case in CASES.items():
        with pytest.raises(Generated) as caught:
            case(seed)
        shaders |= {f"{name}: {x.name}": x.text for x in caught.value.args[0]}
    assert len(shaders) > len(CASES)
    assert browser.complaints_about(shaders) == []
    assert [name for name, text in shaders.items() if shared_bytes(text) > 16384] == []


@pytest.mark.slow
def test_tint_can_complain(browser):
    (complaint,) = browser.complaints_about({"overflow": "const x = 1e30f * 1e30f;"})
    assert "cannot be represented" in complaint

"""Exported models give the reference's results on every target that can be run or emulated here."""

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder, fourier
from strop.ops.decoding import BlockMatMul, BlockRows
from tests.aot import graphs
from tests.aot.devices import DEVICES, Deployed
from tests.backends.cpu.kernels import quantized
from tests.backends.cpu.kernels.cases import Case, assert_same
from tests.backends.cpu.kernels.test_decoding import random_blocks
from tests.passes.helpers import feeds_for
from tests.passes.random_graphs import FloatMaker


def devices(*quick):
    cases = [pytest.param(DEVICES[name], id=name, marks=[pytest.mark.slow] * (name not in quick)) for name in DEVICES]
    return pytest.mark.parametrize("device", cases)


def check(graph, runs, device, folder, tolerance, threads=(1, 3)):
    deployed = Deployed(graph, folder, device, threads)
    for inputs in runs:
        wanted = graphs.reference(graph, *inputs)
        for count in deployed.threads:
            assert_same(deployed(*inputs, threads=count), wanted, tolerance)


@devices("cortex-a53")
def test_float_with_fixed_sizes(device, tmp_path):
    check(graphs.convolutional(2), [[graphs.noise(2, 3, 40, 40)]], device, tmp_path, 2e-5)


@devices("armv7")
def test_float_with_sizes_that_vary(device, tmp_path):
    runs = [[graphs.noise(batch, 3, side, side)] for batch, side in ((1, 5), (3, 47), (0, 8))]
    check(graphs.convolutional("batch", "side"), runs, device, tmp_path, 2e-5)
    assert "#define NET_ARENA_GROWS 0" in (tmp_path / "net.h").read_text()


@devices("cortex-m4")
def test_int8_with_fixed_sizes_gives_the_same_bits(device, tmp_path):
    c = Case(5, symbolic=False)
    check(c.graph(quantized.inverted_residual(c), quantized.matmul(c)), c.runs(), device, tmp_path, 0)


@devices()
@pytest.mark.parametrize("symbolic", [False, True])
def test_every_int8_layer_gives_the_same_bits(device, symbolic, tmp_path):
    c = Case(list(DEVICES.values()).index(device), symbolic=symbolic)
    check(c.graph(*(layer(c) for layer in quantized.LAYERS)), c.runs(), device, tmp_path, 0)


@devices()
def test_weights_in_blocks(device, tmp_path):
    b, rng = strop.GraphBuilder(), np.random.default_rng(0)
    x, numbers = b.input("x", ["n", 256]), b.input("numbers", ["n"], np.int32)
    name = {"cortex-a76": "Q4_K", "neoverse-v1": "Q8_0"}.get(device.cpu, "Q4_0")
    matrix = b.constant(random_blocks(rng, name, 35, 256))
    graph = graphs.built(b, y=b.add(BlockMatMul(name), x, matrix), rows=b.add(BlockRows(name), numbers, matrix))
    runs = [[graphs.noise(n, 256), np.arange(n, dtype=np.int32) + 15] for n in (1, 4, 19)]
    check(graph, runs, device, tmp_path, 2e-5, threads=(2,))


@devices("riscv64")
def test_sizes_from_data_and_a_refused_index(device, tmp_path):
    graph, x = graphs.selecting(), graphs.noise(5000)
    deployed = Deployed(graph, tmp_path, device)
    assert_same(deployed(x, np.array([7])), graphs.reference(graph, x, np.array([7])), 0)
    with pytest.raises(RuntimeError, match=r"node 3 'lookup' \(Gather\)"):
        deployed(x, np.array([2**32 + 7]))  # which a 32-bit address would wrap to 7


@devices()
@pytest.mark.parametrize("number", range(2))
def test_random_graphs(device, number, tmp_path):
    maker = FloatMaker(seed := 10 * list(DEVICES.values()).index(device) + number)
    graph = maker.graph(16)
    check(graph, [list(feeds_for(graph, maker.sizes, seed).values())], device, tmp_path, 1e-4, threads=(2,))


@devices()
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
def test_mathematics_needs_no_library(device, dtype, tolerance, tmp_path):
    b = strop.GraphBuilder()
    x = b.input("x", [203], dtype)
    results = [b.map(name, x) for name in ("exp", "tanh", "erf", "sin", "floor", "ceil", "round")]
    results += [b.map("log", abs(x)), b.map("sqrt", x), b.map("pow", abs(x), x), b.map("mod", x * 99, x + 9)]
    whole = b.cast(x * 1e6, "int64")
    others = {"half": b.cast(x, "float16"), "quotient": b.map("div", whole * whole, whole | 1)}
    graph = graphs.built(b, **{f"y{i}": y for i, y in enumerate(results)}, **others, back=b.cast(whole, dtype))
    check(graph, [[graphs.noise(203).astype(dtype) * 3]], device, tmp_path, tolerance, threads=(1,))


@devices("armv7")
def test_sorting_searching_and_fourier_transforms(device, tmp_path):
    b = GraphBuilder(keeps_composites=True)
    x = b.input("x", [3, "n"])
    spectrum = fourier.along_axis(b, x[..., None], 1, x.shape[1], inverse=False, onesided=True)
    results = [*graphs.searching(b, x, b.input("boxes", ["n", 4])), spectrum]
    graph = graphs.built(b, **{f"y{i}": y for i, y in enumerate(results)})
    check(graph, [[graphs.noise(3, n), graphs.noise(n, 4)] for n in (5, 101)], device, tmp_path, 2e-5, threads=(2,))

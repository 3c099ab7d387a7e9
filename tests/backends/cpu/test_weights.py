"""Each distinct kernel is generated once, and each weight is stored once and at its own size."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import strop
from benchmarks import cases
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.targets import host_target
from strop.builder import GraphBuilder
from strop.ir.types import Quantization
from strop.schedule.constants import exact_halves, of_weights
from tests.backends.cpu.kernels.cases import compiled, program_of

SIDE = 768
WEIGHTS = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32) / 30

SCALES = 1 / 8  # bits for each weight: a paired product has a float for each row, and two for each column


def graph_of(build, dtype="float32"):
    b = GraphBuilder()
    b.output("y", build(b, b.input("x", ["n", SIDE], dtype)))
    return b.graph()


def bits_for_each_weight(graph, tolerance=1e-4):
    """Checks the results too."""
    native, reference = (strop.Session(graph, backend=name, cache=False) for name in ("native", "reference"))
    for rows in (1, 29):
        x = WEIGHTS[:rows].astype(native.inputs[0].dtype) * 30
        np.testing.assert_allclose(native(x).astype(np.float32), reference(x).astype(np.float32), atol=tolerance)
    return program_of(native).weights.size * 8 / WEIGHTS.size


def test_equal_layers_are_generated_once():
    def layers(b, x):
        for i in range(9):
            x = b.normalize(b.gelu(x @ (WEIGHTS + i) + WEIGHTS[i]))
        return x

    assembly = generate(graph_of(layers), host_target())
    assert (len(assembly.steps), len(assembly.kernels)) == (18, 2)


@pytest.mark.slow
def test_minilm_generates_no_kernel_twice(models):
    assembly = generate(strop.load(cases.recorded(models, "onnx/minilm.onnx").path), host_target())
    assert len(assembly.kernels) == len({code.name for code in assembly.kernels.values()}) < 16


def test_a_weight_that_is_used_four_times_is_stored_once():
    def products(b, x):
        y = b.map("tanh", b.map("tanh", x @ WEIGHTS) @ WEIGHTS.copy())
        return y @ b.transpose(b.constant(WEIGHTS.T), [1, 0]) + x[:1] @ WEIGHTS

    assert 32 <= bits_for_each_weight(graph_of(products)) <= 32 + SCALES


@pytest.mark.parametrize(("rows", "dtype"), [(768, np.float32), (763, ml_dtypes.bfloat16)])
def test_tied_embeddings_are_stored_once(rows, dtype):
    b, table = GraphBuilder(), WEIGHTS[:rows].astype(dtype)
    x = b.cast(b.gather(b.constant(table), b.input("tokens", [2, "n"], np.int64)), "float32")
    b.output("y", x @ b.cast(b.constant(table.T.copy()), "float32"))
    session, tokens, real = strop.Session(b.graph(), cache=False), [[0, 17, -1], [rows - 1, 300, 5]], table.astype("f")
    np.testing.assert_allclose(session(tokens), real[tokens] @ real.T, atol=1e-5)
    assert program_of(session).weights.size < 1.02 * table.nbytes
    with pytest.raises(strop.InputError, match=str(rows)):
        session([[0], [rows]])


@pytest.mark.skipif(not host_target().converts_half, reason="without the instruction, float16 is stored widened")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_take_sixteen_bits(dtype):
    halves = WEIGHTS.astype(dtype)
    assert 16 <= bits_for_each_weight(graph_of(lambda b, x: x @ halves, dtype), 0.04) <= 16 + SCALES
    assert (
        16
        <= bits_for_each_weight(graph_of(lambda b, x: x @ b.transpose(b.cast(halves, "float32"), [1, 0])))
        <= 16 + SCALES
    )
    assert 16 <= bits_for_each_weight(graph_of(lambda b, x: x @ halves.astype(np.float32))) <= 16 + SCALES


@pytest.mark.parametrize(("zero_points", "bits"), [(False, 4.5), (True, 4.75)])
def test_four_bit_blocks_take_their_own_size(zero_points, bits):
    numbers = np.random.default_rng(0)
    scale = numbers.uniform(0.005, 0.02, (SIDE // 32, SIDE)).astype(np.float16)
    q = Quantization.of(scale, numbers.integers(6, 10, scale.shape) if zero_points else 8, 0, 32)
    codes = q.quantize(WEIGHTS, np.dtype(ml_dtypes.uint4))
    assert bits_for_each_weight(graph_of(lambda b, x: x @ b.constant(codes, quantization=q))) == bits


@pytest.mark.parametrize("zero_point", [np.int8(0), np.uint8(128), np.uint8(3)])
def test_large_integer_weights_are_never_widened_whole(zero_point):
    limits, b = np.iinfo(zero_point.dtype), GraphBuilder()
    stored = np.random.default_rng(0).integers(limits.min, limits.max + 1, WEIGHTS.shape, zero_point.dtype)
    weights = b.transpose(b.cast(stored, "int32") - int(zero_point), [1, 0])
    b.output("y", (b.cast(b.input("x", ["n", SIDE], "uint8"), "int32") - 7) @ weights)
    graph, x = b.graph(), stored[:5].view(np.uint8)
    assert all(x.data is None or x.data.nbytes <= 2 * stored.size for node in graph.nodes for x in node.inputs)
    wanted = (x.astype(np.int64) - 7) @ (stored.astype(np.int64) - zero_point).T
    for target in ("portable-avx2", "portable-neon-dotprod", None):
        np.testing.assert_array_equal(compiled(graph, target)(x), wanted)


def test_arithmetic_on_a_large_half_constant_still_folds(tmp_path):
    graph = graph_of(lambda b, x: x @ (b.cast(WEIGHTS.astype(np.float16), "float32") * 0.3))
    assert [node.op.name for node in graph.nodes if node.outputs[0] in graph.results] == ["MatMul"]
    assert graph.nodes[-1].inputs[1].data is not None
    strop.save(graph_of(lambda b, x: x @ b.cast(WEIGHTS.astype(np.float16), "float32")), path := tmp_path / "m.tflite")
    np.testing.assert_allclose(strop.Session(path)(WEIGHTS[:1]), WEIGHTS[:1] @ WEIGHTS, atol=1e-3)


def test_shapes_and_outputs_share_their_weights_in_the_cache(tmp_path):
    graph = graph_of(lambda b, x: b.relu(b.name(x @ WEIGHTS, "product")))
    variants = [{}, {"shapes": {"x": [1, SIDE]}}, {"shapes": {"x": [50, SIDE]}}, {"outputs": ["product"]}]
    for from_cache in (False, True):
        assert [strop.Session(graph, cache=tmp_path, **x).from_cache for x in variants] == [from_cache] * 4
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < WEIGHTS.nbytes * 1.05
    first, second = (program_of(strop.Session(graph, cache=False, **x)).weights for x in variants[:2])
    assert first.segments == second.segments


def test_a_graph_is_cached_by_its_content(tmp_path):
    def opened(weights):
        session = strop.Session(graph_of(lambda b, x: x @ weights), cache=tmp_path)
        np.testing.assert_allclose(session(WEIGHTS[:2]), WEIGHTS[:2] @ weights, atol=1e-5)
        return session.from_cache

    changed = WEIGHTS.copy()
    assert [opened(WEIGHTS), opened(changed), opened(WEIGHTS.T)] == [False, True, False]
    changed[500, 500] += 1
    assert not opened(changed)


def test_an_entry_whose_weights_are_gone_is_compiled_again(tmp_path):
    graph = graph_of(lambda b, x: x @ WEIGHTS)
    strop.Session(graph, cache=tmp_path)
    (file,) = tmp_path.glob("*.weights")
    file.chmod(0o600), file.unlink()
    assert [strop.Session(graph, cache=tmp_path).from_cache for _ in range(2)] == [False, True]


LOAD = """
import sys, numpy, strop
import strop.backends.cpu.compiler, strop.formats.onnx, onnx
peak = lambda: int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) << 10
before = peak()
session = strop.Session(sys.argv[1], cache=False)
y = session(numpy.ones((1, 2048), session.inputs[0].dtype))
print(peak() - before, float(y.max()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("dtype", "external"), [("float32", True), ("float32", False), ("float16", False)])
def test_a_first_load_holds_the_weights_once(tmp_path, dtype, external):
    """Each layer reads two halves of one tensor, so memory must not be given back before its last reader."""
    layers = 24 if dtype == "float32" else 48
    nodes = " ".join(
        f"l{i}, r{i} = Split<axis=1, num_outputs=2>(w{i}) p{i} = MatMul(a{i}, l{i}) q{i} = MatMul(a{i}, r{i})"
        f" a{i + 1} = Concat<axis=1>(p{i}, q{i})"
        for i in range(layers)
    )
    kind = dtype.removesuffix("32")
    header = f'<ir_version: 10, opset_import: ["": 21]> g ({kind}[n, 2048] a0) => ({kind}[n, 2048] a{layers})'
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    for i in range(layers):
        weights = np.full((2048, 2048), 1 / 2048, dtype)
        weights[i], weights[i + 1] = 0, 2 / 2048
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{i}"))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=external)
    peak, largest = subprocess.check_output([sys.executable, "-c", LOAD, path], text=True).split()
    assert float(largest) == 1 and int(peak) < 1.3 * layers * weights.nbytes


@pytest.mark.parametrize("odd", [2.0**-24, 3 * 2.0**-25, 65504, 65536, 1 + 2.0**-10, 1 + 2.0**-11, np.inf, np.nan])
def test_one_number_decides_whether_weights_fit_float16(odd):
    data = np.full((200, 200), 1 + 2.0**-9, np.float32)
    data[-1, 7] = odd
    with np.errstate(over="ignore"):
        fits = np.isfinite(odd) and float(np.float16(odd)) == odd
    assert of_weights(strop.GraphBuilder().constant(data.T)).narrowest == (np.float16 if fits else np.float32)


def test_every_finite_half_is_packed_as_itself():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(64, -1).T
    np.testing.assert_array_equal(exact_halves(halves.astype(np.float32)).view(np.uint16), halves.view(np.uint16))

"""Circle's additions to TFLite, against their formulas, and the table of how the two schemas differ."""

import inspect
import re
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as litert
from circle_schema.v0_10 import circle as modules
from numpy.testing import assert_allclose

import strop
from strop.formats.tflite import schema
from strop.formats.tflite.read import BUILTINS, REFUSED
from tests.formats.tflite.models import Graph, Tensor, const, op, packed, tables
from tests.formats.tflite.oracle import floats, integers, run_session, x

F32 = "float32"
circle = SimpleNamespace(
    **{
        name: getattr(module, name)
        for stem, module in vars(modules).items()
        for name in (stem, f"{stem}T")
        if inspect.ismodule(module) and hasattr(module, name)
    }
)


def _written(result):
    return packed(tables(result, schema=circle), b"CIR0")


def _run(result, backend):
    graph = Graph([result])
    return run_session(strop.Session(_written(graph), backend=backend), [tensor.array for tensor in graph.inputs])[0]


def _numbered(enumeration):
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


def _slots(module, name):
    source = inspect.getsource(getattr(module, name).Pack if name.endswith("T") else getattr(module, name))
    return {(int(at) - 4) // 2: field for field, at in re.findall(r"def (\w+)\(self\):\n.*Offset\((\d+)\)", source)}


def test_operators_and_options_are_numbered_alike():
    for name in ("BuiltinOperator", "BuiltinOptions", "BuiltinOptions2"):
        assert _numbered(getattr(litert, name)).items() <= schema.names(name).items()
    own = {name for code, name in schema.names("BuiltinOperator").items() if code < 0}
    assert own <= {*BUILTINS, *REFUSED}


def test_tables_of_options_have_the_same_fields():
    differing = {
        name
        for name in {*_numbered(litert.BuiltinOptions).values()} - {"NONE"}
        if [*vars(getattr(litert, f"{name}T")())] != [*vars(getattr(circle, f"{name}T")())]
    }
    assert differing == {"BatchMatMulOptions", "FullyConnectedOptions"}  # other names, and a field that is refused


@pytest.mark.parametrize(
    ("dialect", "module"), [(schema.TFLITE, litert), (schema.CIRCLE, circle)], ids=["TFL3", "CIR0"]
)
def test_the_table_of_differences(dialect, module):
    assert _numbered(module.TensorType).items() <= {**schema.names("TensorType"), **dialect.tensor_types}.items()
    assert _numbered(module.QuantizationDetails) == {0: "NONE", **dialect.quantization_details}
    assert _slots(module, "Tensor")[10] == dialect.tensor_slot_10
    assert _slots(module, "SubGraph").get(5, "DataFormat") == dialect.subgraph_slot_5  # Circle's is deprecated
    assert (min(_numbered(module.BuiltinOperator)) < 0) == dialect.signed_codes


def _standardized(array, axes, epsilon):
    return (array - array.mean(axes, keepdims=True)) / np.sqrt(array.var(axes, keepdims=True) + epsilon)


def test_instance_norm(backend):
    image, gamma, beta = x(2, 3, 4, 5), floats(5), floats(1)
    got = _run(op("INSTANCE_NORM", image, gamma, beta, epsilon=0.1, fusedActivationFunction=1), backend)
    assert_allclose(got, np.maximum(_standardized(image.array, (1, 2), 0.1) * gamma + beta, 0), atol=1e-5)


def test_an_old_file_has_only_the_byte_of_an_operator_code():
    model = tables(op("INSTANCE_NORM", x(1, 2, 2, 3), floats(3), floats(3), epsilon=0.1), schema=circle)
    model.operatorCodes[0].builtinCode = 0
    assert "Normalize" in [node.op.name for node in strop.load(packed(model, b"CIR0")).nodes]


def test_rms_norm(backend):
    rows, gamma = x(2, 3, 8), floats(8)
    expected = gamma * rows.array / np.sqrt((rows.array**2).mean(-1, keepdims=True) + 0.01)
    assert_allclose(_run(op("RMS_NORM", rows, gamma, epsilon=0.01), backend), expected, atol=1e-5)


def test_rope_turns_pairs_by_their_position_s_angles(backend):
    heads, angles = x(1, 2, 3, 8), floats(3, 4)
    turned = (heads.array[..., :4] + 1j * heads.array[..., 4:]) * np.exp(1j * angles)
    got = _run(op("ROPE", heads, *(np.tile(f(angles), 2)[None, None] for f in (np.sin, np.cos)), mode=0), backend)
    assert_allclose(got, np.concatenate([turned.real, turned.imag], -1), atol=1e-5)


@pytest.mark.skipif(not find_spec("onert"), reason="onert is not installed")
@pytest.mark.parametrize("name", ["RMS_NORM", "ROPE"])
def test_matches_onert(name, tmp_path, backend):
    """It can crash, so it has a process of its own. Its ROPE is right for one position only."""
    heads = x(1, 2, 1, 8)
    rest, options = ([floats(8)], {"epsilon": 0.01}) if name == "RMS_NORM" else (floats(2, 1, 1, 1, 8), {"mode": 0})
    result = op(name, heads, *rest, out=Tensor(F32, heads.shape), **options)
    (tmp_path / "m.circle").write_bytes(_written(result))
    np.save(tmp_path / "x.npy", heads.array)
    program = "import numpy as n, onert; n.save('y.npy', onert.infer.session('m.circle').infer([n.load('x.npy')])[0])"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_allclose(_run(result, backend), np.load(tmp_path / "y.npy"), atol=1e-5)


def test_gru(backend):
    steps, w, b, r, c, h = x(5, 1, 3), floats(12, 3), floats(12), floats(12, 4), floats(12), floats(1, 4)
    got = _run(op("GRU", steps, w, b, r, c, h, out=Tensor(F32, (1, 1, 4)), timeMajor=False), backend)
    for step in steps.array:
        u, v = np.split(step @ w.T + b, 3, 1), np.split(h @ r.T + c, 3, 1)
        update, reset = (1 / (1 + np.exp(-u[i] - v[i])) for i in (0, 1))
        h = update * h + (1 - update) * np.tanh(u[2] + reset * v[2])
    assert_allclose(got, h[None], atol=1e-5)


def _uint4():
    stored, scales, zeros = integers(3, 5, low=0, high=15, dtype="uint8"), floats(3), np.array([8, 3, 0])
    nibbles = np.append(stored, np.uint8(0))
    tensor = Tensor("UINT4", (3, 5), raw=(nibbles[::2] | nibbles[1::2] << 4).tobytes(), q=(scales, zeros))
    return tensor, (stored - zeros[:, None]) * scales[:, None]


def _ggml(kind):
    scales = floats(6, 1, low=0.01, high=0.02).astype("float16")
    if kind == "GGML_Q8_0":
        body = numbers = integers(6, 32, low=-128, high=127, dtype="int8")
    else:
        numbers = integers(6, 32, low=-8, high=7)
        body = (numbers[:, :16] + 8 | numbers[:, 16:] + 8 << 4).astype("uint8")
    raw = np.hstack([scales.view("uint8"), body.view("uint8")]).tobytes()
    return Tensor(kind, (3, 64), raw=raw), (numbers * scales.astype(F32)).reshape(3, 64)


@pytest.mark.parametrize("kind", ["UINT4", "GGML_Q4_0", "GGML_Q8_0"])
def test_packed_weights(kind, backend):
    weights, real = _uint4() if kind == "UINT4" else _ggml(kind)
    rows = x(2, real.shape[1])
    assert_allclose(_run(op("FULLY_CONNECTED", rows, weights, None), backend), rows.array @ real.T, 1e-5, 1e-4)
    if kind != "UINT4":
        picked = op("GATHER", weights, op("ARG_MAX", x(1, 1), 1, out="int32"), out=F32, axis=0)
        assert_allclose(_run(picked, backend), real[:1], 1e-6)


def test_shuffled_float_weights(backend):
    rows, weights = x(2, 3), floats(32, 3)
    stored = weights.reshape(2, 16, 3).transpose(0, 2, 1).reshape(32, 3)
    got = _run(op("FULLY_CONNECTED", rows, stored, None, weightsFormat=127), backend)
    assert_allclose(got, rows.array @ weights.T, atol=1e-5)


def _packed_as(kind):
    return op("FULLY_CONNECTED", x(1, 32), Tensor(kind, (1, 32), raw=bytes(64)))


@pytest.mark.parametrize(
    ("name", "result"),
    [
        *((name, op(name, x(1))) for name in ("ATTENTION", "BCQ_FULLY_CONNECTED", "BCQ_GATHER", "RUN_MODEL")),
        *((name, _packed_as(name)) for name in ("GGML_Q4_1", "GGML_Q8_1", "MXFP4", "MXINT8")),
        ("HUFFMAN", op("ADD", x(1), const([1.0], compressionType=1))),
        ("mode = 1", op("ROPE", x(1, 1, 1, 2), x(2), x(2), mode=1)),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_what_is_not_established_is_refused_by_name(name, result):
    with pytest.raises(strop.UnsupportedError, match=name):
        strop.load(_written(result))

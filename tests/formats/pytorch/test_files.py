""".pt2 files, with no PyTorch installed."""

import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import strop
from tests.formats.pytorch.archives import ROWS, dense, expected, meta, node, zipped

X = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)
MODEL, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


def opened(members, **options):
    return strop.Session(zipped(members), backend="reference", **options)


def graph_of(members):
    return members[MODEL]["graph_module"]["graph"]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_it_runs_and_is_cached(tmp_path, compression):
    (path := tmp_path / "model.pt2").write_bytes(zipped(dense(), compression))
    for from_cache in (False, True):
        session = strop.Session(path, cache=tmp_path / "cache")
        assert session.from_cache == from_cache and session.inputs[0].shape == ("s0", 3)
        np.testing.assert_allclose(session.run({"x": X})["linear"], expected(X), atol=1e-6)


def test_commands(tmp_path):
    (tmp_path / "model.pt2").write_bytes(zipped(dense()))
    np.save(tmp_path / "samples.npy", X)

    def command(*words):
        return subprocess.check_output([sys.executable, "-m", "strop", *words], cwd=tmp_path, text=True)

    assert "s0" in command("inspect", "model.pt2")
    command("convert", "model.pt2", "model.tflite")
    command("quantize", "model.pt2", "--data", "samples.npy", "-o", "small.onnx")
    command("export", "model.pt2", "-o", "library")
    for name, tolerance in (("model.tflite", 1e-6), ("small.onnx", 0.1)):
        np.testing.assert_allclose(strop.Session(tmp_path / name, backend="reference")(X), expected(X), atol=tolerance)
    assert list((tmp_path / "library").glob("*.h"))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_loaded(tmp_path):
    trap = pickle.dumps(Touches(tmp_path / "loaded"))
    members = dense() | {"data/sample_inputs/model.pt": trap}
    np.testing.assert_allclose(opened(members)(X), expected(X), atol=1e-6)
    with pytest.raises(strop.UnsupportedError, match="weights are a pickle"):
        opened(members | {"data/weights/model.pt": trap})
    members[WEIGHTS]["config"]["bias"] |= {"use_pickle": True, "path_name": "weight_1"}
    with pytest.raises(strop.UnsupportedError, match="'bias' is a pickle"):
        opened(members | {"data/weights/weight_1": trap})
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("place", ["size", "guard"])
@pytest.mark.parametrize(
    "text",
    [
        "open({path!r}, 'w')",
        "__import__('pathlib').Path({path!r}).touch()",
        "Pow(Integer(9), Pow(Integer(9), Integer(9)))",
        "(" * 5000 + "1" + ")" * 5000,
        "-" * 100_000 + "1",
        "+".join(["1"] * 100_000),
        f"Pow(Add({ROWS}, FloorDiv({ROWS}, 3), FloorDiv({ROWS}, 5), FloorDiv({ROWS}, 7)), 60)",
    ],
    ids=lambda text: text[:12],
)
def test_no_text_is_evaluated(tmp_path, place, text):
    members, text = dense(), text.format(path=str(tmp_path / "evaluated"))
    if place == "size":
        graph_of(members)["tensor_values"]["linear"] = meta(text, 4)
    else:
        members[MODEL]["guards_code"] = [text]
    with pytest.raises((strop.ModelError, strop.UnsupportedError)):
        opened(members)
    assert not (tmp_path / "evaluated").exists()


@pytest.mark.parametrize(
    "guard",
    [
        "S % 2 == 1",
        "S != 4 and S > 1",
        "S == 5 or S < 2",
        "math.trunc(0.7 * torch.sym_float(S)) == 3",
        "max(S, 3) // 5 >= 1",
    ],
)
def test_guards_hold_a_run_to_what_the_exporter_assumed(guard):
    members = dense()
    members[MODEL]["guards_code"] = [guard.replace("S", "L['x'].size()[0]")]
    session = opened(members)
    assert session(X).shape == (5, 4)
    with pytest.raises(strop.InputError, match="exported on the condition"):
        session(X[:4])


def test_missing_operators_are_one_error():
    members = dense()
    graph_of(members)["nodes"] += [node(f"{name}.default", name, self="x") for name in ("lgamma", "digamma")]
    with pytest.raises(strop.UnsupportedError, match=r"not have: aten\.digamma\.default, aten\.lgamma\.default$"):
        opened(members)


def test_an_unknown_argument_is_refused():
    members = dense()
    graph_of(members)["nodes"][1] = node("relu_.default", "relu", self="linear", slope={"as_float": 0.1})
    with pytest.raises(strop.UnsupportedError, match="arguments that strop does not know: slope"):
        opened(members)


def test_a_custom_operator():
    members = dense()
    graph_of(members)["nodes"][1] = node("", "relu", x="linear", by={"as_int": 2}) | {
        "target": "torch.ops.my.scale.default"
    }
    graph_of(members)["outputs"][0]["as_tensor"]["name"] = "relu"
    strop.register_op("my.scale", lambda x, by: x, lambda x, by: np.maximum(x, 0) * by)
    np.testing.assert_allclose(opened(members)(X), 2 * expected(X), atol=1e-5)


@pytest.mark.parametrize(
    ("bias", "message"),
    [(meta(4, offset=13), "needs 68 bytes, and has 64"), (meta(1 << 30, strides=[0]), "STROP_MAX_FOLDING")],
)
def test_weights_cannot_outgrow_their_bytes(bias, message):
    members = dense()
    members[WEIGHTS]["config"]["bias"]["tensor_meta"] = bias
    with pytest.raises(strop.ModelError, match=message):
        opened(members)


def test_a_file_that_is_cut_short():
    with pytest.raises(strop.ModelError, match="cut short"):
        strop.Session(zipped(dense())[:-40])


def test_a_package_of_several_programs():
    members = dense()
    members |= {name.replace("model_", "other_").replace("model.", "other."): x for name, x in dense().items()}
    members["models/other.json"]["graph_module"]["graph"]["nodes"].pop()
    assert opened(members)(X).min() == 0 > opened(members, signature="other")(X).min()
    with pytest.raises(strop.InputError, match="'model', 'other'"):
        opened(members, signature="third")

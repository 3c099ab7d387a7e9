"""What is hashed is what is compiled, and a model's files may change at any moment."""

import gzip
import io
import os
import pickle
import sys
import weakref

import numpy as np
import onnx
import psutil
import pytest

import strop
from strop import formats
from strop.files import contents
from strop.files.model_file import ModelFile
from strop.runtime.cache import Cache
from strop.session import compiling, opening
from tests.session.models import WEIGHTS, assert_dense, dense_model, hits, with_side_file

links = pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
MOMENTS = {
    "before hashing": (Cache, "__init__"),
    "before the look-up": (Cache, "load"),
    "before reading": (formats, "read"),
    "before a side file": (ModelFile, "side"),
    "before compiling": (compiling, "for_this_cpu"),
    "before storing": (Cache, "store"),
}


@pytest.fixture(autouse=True)
def large_files_and_a_new_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(contents, "SMALL", 0)
    monkeypatch.setattr(contents, "_CHUNK", 5000)
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))


def opened_during(change, moment, path, monkeypatch):
    """The session, or None if it was refused."""
    owner, name = MOMENTS[moment]
    original, pending = getattr(owner, name), [change]

    def changing(*arguments, **options):
        if pending:
            pending.pop()()
        return original(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, changing)
        try:
            return strop.Session(path)
        except strop.ModelError as error:
            assert any(cause in str(error) for cause in ("changed since", "bytes of data", "empty"))
            return None


def version(folder, sign):
    """One that is paired with the other's weights gives the answers of neither."""
    folder.mkdir()
    model = dense_model(sign * WEIGHTS)
    model.graph.node[1].op_type = "Relu" if sign > 0 else "Abs"
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return folder / "m.onnx"


def switch(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


@links
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("linked", ["folder", "model", "both through one"])
def test_a_link_that_is_switched_while_the_model_is_opened(tmp_path, monkeypatch, moment, linked):
    old, new = version(tmp_path / "v1", 1), version(tmp_path / "v2", -1)
    link, targets = tmp_path / "current", (old, new) if linked == "model" else (old.parent, new.parent)
    path = link if linked == "model" else link / "m.onnx"
    link.symlink_to(targets[0])
    if linked == "both through one":  # as Kubernetes mounts a volume
        (path := tmp_path / "m.onnx").symlink_to("current/m.onnx")
        (tmp_path / "w.bin").symlink_to("current/w.bin")
    session = opened_during(lambda: switch(link, targets[1]), moment, path, monkeypatch)
    if session or linked != "both through one":
        assert_dense(session)
    assert_dense(strop.Session(old))
    np.testing.assert_allclose(strop.Session(path)(np.eye(64, dtype=np.float32)), abs(WEIGHTS), atol=1e-6)


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("change", ["truncated", "halved", "overwritten"])
@pytest.mark.parametrize("side_file", [False, True])
def test_a_file_that_changes_while_the_model_is_opened(path, monkeypatch, moment, change, side_file):
    if side_file:
        with_side_file(path, WEIGHTS)
    victim = path.with_name("weights.bin") if side_file else path
    good, status = victim.read_bytes(), victim.stat()
    changed = {"truncated": b"", "halved": good[:8000], "overwritten": good.replace(WEIGHTS.data, (-WEIGHTS).data)}

    def write(data):
        victim.write_bytes(data)
        os.utime(victim, ns=(status.st_atime_ns, status.st_mtime_ns))

    if session := opened_during(lambda: write(changed[change]), moment, path, monkeypatch):
        read_after_the_change = moment in (list(MOMENTS)[:4] if side_file else ["before hashing"])
        assert_dense(session, weights=-WEIGHTS if read_after_the_change else WEIGHTS)
    write(good)
    assert_dense(strop.Session(path))
    write(changed["overwritten"])
    assert_dense(strop.Session(path), weights=-WEIGHTS)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite", ".npy"])
def test_a_graph_outlives_its_file_and_may_be_saved_over_it(tmp_path, suffix):
    def dense(weights):
        b = strop.GraphBuilder()
        b.output("y", b.relu(b.input("x", [5, 64]) @ b.weights(weights)))
        return b.graph()

    path = tmp_path / f"m{suffix}"
    if suffix == ".npy":
        np.save(path, WEIGHTS)
        graph = dense(path)
    else:
        strop.save(dense(WEIGHTS), path)
        strop.save(graph := strop.load(path), path)
    os.truncate(path, 0)
    assert_dense(strop.Session(graph))


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_session_holds_neither_its_files_nor_their_bytes(path, monkeypatch, backend, suffix):
    with_side_file(path, WEIGHTS)
    if suffix == ".tflite":
        graph = strop.quantize(strop.load(path, shapes={"x": (64, 64)}), [{"x": WEIGHTS}])
        strop.save(graph, path := path.with_suffix(suffix))
    buffers = []

    def read(self, original=contents.Contents._read):
        buffers.append(weakref.ref((data := original(self)).obj))
        return data

    monkeypatch.setattr(contents.Contents, "_read", read)
    monkeypatch.setattr(opening, "_WORTH_COLLECTING", 0)
    sessions = [strop.Session(path, backend=backend) for _ in range(2)]
    assert buffers and all(buffer() is None for buffer in buffers)
    if backend == "native":
        assert sessions[1].from_cache and len(buffers) == (2 if suffix == ".onnx" else 1)  # a hit reads none whole
    held = [file.path for file in psutil.Process().open_files()]
    assert {str(path), str(path.with_name("weights.bin"))}.isdisjoint(held)


def test_a_model_proto(path):
    proto = dense_model()
    session = strop.Session(proto)
    proto.Clear()
    assert_dense(pickle.loads(pickle.dumps(session)))
    assert hits(dense_model()) == [True, True]
    assert strop.load(dense_model()).inputs == session.inputs


def test_an_open_file(path):
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
    (after_a_header := io.BytesIO(b"head" + path.read_bytes())).seek(4)
    with_side_file(path, WEIGHTS)
    with path.open("rb") as plain, gzip.open(path.with_suffix(".gz")) as packed:
        for file in (plain, packed, after_a_header):
            assert_dense(strop.Session(file))
            assert not file.closed
        with pytest.raises(strop.InputError, match=r"seek\(0\)"):
            strop.Session(plain)
    with pytest.raises(strop.InputError, match="closed file"):
        strop.Session(plain)
    with path.open() as text, pytest.raises(strop.InputError, match="mode 'rb'"):
        strop.Session(text)

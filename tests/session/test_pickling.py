"""Sessions and graphs that travel to another process."""

import copy
import os
import pickle
import shutil

import numpy as np
import onnx
import pytest

import strop
from strop.files import contents, locations
from strop.runtime import cpu
from strop.session import opening
from tests.formats.models import model_bytes
from tests.session.models import WEIGHTS, assert_dense, counter, dense_model, in_new_process, rows, with_side_file


def landed(session):
    return pickle.loads(pickle.dumps(session))


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Of a large file, a session keeps only the hash."""
    if request.param == "large":
        monkeypatch.setattr(contents, "SMALL", 0)
    return request.param


@pytest.mark.parametrize("source", [str, strop.load, lambda path: path.read_bytes()])
def test_a_pickle_has_the_model_and_the_options(path, backend, source, size):
    session = strop.Session(source(path), backend=backend, shapes={"x": (5, 64)}, outputs=["y"])
    session.metadata["note"] = "mine"
    data = pickle.dumps(session)
    path.unlink()
    for other in (pickle.loads(data), landed(pickle.loads(data)), copy.deepcopy(session), copy.copy(session)):
        assert (other.inputs, other.outputs, other.metadata) == (session.inputs, session.outputs, session.metadata)
        assert_dense(other)


def test_side_files_travel_and_meet_the_cache(path, tmp_path, size):
    with_side_file(path, WEIGHTS)
    pickles = [pickle.dumps(strop.Session(path, cache=tmp_path / "cache")) for _ in range(2)]  # compiled, and cached
    with_side_file(path, -WEIGHTS)
    shutil.rmtree(tmp_path / "cache")
    for data, from_cache in zip(pickles, (False, True), strict=True):
        other = pickle.loads(data)
        assert other.from_cache == from_cache
        assert_dense(other)


def test_a_model_from_the_hub_is_not_fetched_again(path, monkeypatch):
    monkeypatch.setattr(locations, "_from_hub", lambda address: path)
    data = pickle.dumps(strop.Session("hf://owner/repo/dense.onnx"))
    monkeypatch.delattr(locations, "_from_hub")
    path.unlink()
    assert_dense(pickle.loads(data))


CHANGES = {
    "truncated": lambda file: os.truncate(file, 0),
    "overwritten": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "deleted": os.remove,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("source", [str, strop.load])
def test_a_session_outlives_its_files(path, backend, source, size, change):
    with_side_file(path, WEIGHTS)
    session = strop.Session(source(path), backend=backend)
    for file in (path.with_name("weights.bin"), path):
        CHANGES[change](file)
    assert_dense(session)
    assert_dense(landed(landed(session)))


def test_a_variable_s_start_outlives_its_file(tmp_path, backend):
    np.arange(4096).tofile(tmp_path / "start")
    b = strop.GraphBuilder()
    b.variable("v", b.constant(np.memmap(tmp_path / "start", np.int64, "r")))
    b.assign("v", b.read("v") + 1)
    b.output("v", b.read("v"))
    session = strop.Session(b.graph(), backend=backend)
    os.truncate(tmp_path / "start", 0)
    assert session.clone()()[-1] == landed(session)()[-1] == 4096
    with pytest.raises(strop.ModelError, match="cut short"):
        strop.Session(b.graph(), backend=backend)


def test_code_that_travels_for_a_lost_model_never_meets_an_older_cpu(path, monkeypatch):
    monkeypatch.setattr(contents, "SMALL", 0)
    session = strop.Session(path)
    path.write_bytes(dense_model(-WEIGHTS).SerializeToString())
    monkeypatch.setattr(cpu, "features", frozenset)
    with pytest.raises(strop.UnsupportedError, match="does not suit this CPU"):
        landed(session)


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_with_cases_outlives_its_file(path, backend, size, change):
    text = "(float[64, 64] x, int64[1] axes) => (float[m] y) { p = Mul(x, w) y = ReduceSum<keepdims = 0>(p, axes) }"
    path.write_bytes(model_bytes(text, w=WEIGHTS))
    session = strop.Session(path, backend=backend)
    CHANGES[change](path)
    for axis, each in enumerate((session, landed(session))):
        np.testing.assert_allclose(each(rows(64), [axis]), (rows(64) * WEIGHTS).sum(axis), atol=1e-4)


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_with_cases_outlives_a_side_file_that_comes_after_the_open_question(path, size, change):
    text = "(float[64, 64] x, int64[1] axes) => (float[m] y) { s = ReduceSum<keepdims = 0>(x, axes) y = MatMul(s, w) }"
    onnx.save(onnx.load_from_string(model_bytes(text, w=WEIGHTS)), path, save_as_external_data=True, location="w.bin")
    session = strop.Session(path)
    CHANGES[change](path.with_name("w.bin"))
    for axis, each in enumerate((session, landed(session))):
        np.testing.assert_allclose(each(rows(64), [axis]), rows(64).sum(axis) @ WEIGHTS, atol=1e-3)


@pytest.mark.parametrize("duplicate", [landed, copy.deepcopy])
def test_the_state_travels_and_then_goes_its_own_way(backend, duplicate):
    session = strop.Session(counter(), backend=backend)
    session(1)
    other = duplicate(session)
    assert [other(1)[0], other(1)[0], session(1)[0]] == [2, 3, 2]
    other.reset()
    assert other(1)[0] == 1

    b = strop.GraphBuilder()
    b.output("y", b.random_uniform([8]))
    np.testing.assert_array_equal(duplicate(unseeded := strop.Session(b.graph(), backend=backend))(), unseeded())


def test_defaults_are_those_of_where_it_lands(path, tmp_path, monkeypatch):
    pickles = [pickle.dumps(strop.Session(path, **options)) for options in ({}, {"threads": 2, "cache": False})]
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "there"))
    monkeypatch.setenv("STROP_TARGET", "portable-neon")
    monkeypatch.setattr(opening, "allowed_cores", lambda: 3)
    runners = [pickle.loads(data)._backend for data in pickles]
    assert [(runner._threads, runner.program.target) for runner in runners] == [(n, "portable-neon") for n in (3, 2)]
    assert len(list((tmp_path / "there").glob("*.program"))) == 1


def test_a_pickle_starts_warm_in_another_process(path, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(session := strop.Session(path)))
    path.unlink()
    script = """
        import pickle

        session = pickle.loads(open(sys.argv[1], "rb").read())
        result = session([[1] * 64]).tolist(), "llvmlite" in sys.modules
    """
    assert in_new_process(script, tmp_path / "pickle") == [session([[1] * 64]).tolist(), False]


def test_a_closed_session_does_not_pickle(path):
    (session := strop.Session(path, backend="reference")).close()
    with pytest.raises(strop.StropError, match="closed"):
        pickle.dumps(session)


@pytest.mark.parametrize("duplicate", [landed, copy.deepcopy])
def test_a_deep_graph_pickles(duplicate):
    b = strop.GraphBuilder()
    x = b.input("x", ["n"], "int64")
    for _ in range(1200):
        x = b.name(x + 1, "last")
    b.output("y", b.concat([x, x], 0))
    assert str(graph := duplicate(b.graph())) == str(b.graph())
    assert strop.Session(graph, backend="reference")([1]).tolist() == [1201, 1201]


def test_side_files_beside_a_link_s_target_travel(path, tmp_path):
    with_side_file(path, WEIGHTS)
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links/latest.onnx").symlink_to(path)
    data = pickle.dumps(strop.Session(link, cache=False))
    with_side_file(path, -WEIGHTS)
    assert_dense(pickle.loads(data))
    assert_dense(strop.Session(link), weights=-WEIGHTS)

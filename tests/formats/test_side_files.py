"""The files beside a model: where they may lie, and under which names a model may be saved."""

import os

import numpy as np
import onnx
import pytest

import strop
from tests.formats.caffe import helpers as caffe
from tests.formats.models import model
from tests.formats.openvino.nets import Const, single
from tests.formats.tengine import helpers as tengine
from tests.formats.test_nnpackage import package

X = np.float32([[1, 2]])


def _onnx(folder, w, location="net.data"):
    proto = model("(float[1, 2] x) => (float[1, 2] y) { y = Add(x, w) }", w=w)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
    proto.graph.initializer[0].ClearField("raw_data")
    (folder / "net.onnx").write_bytes(proto.SerializeToString())
    (folder / "net.data").write_bytes(w.tobytes())
    return folder / "net.onnx", folder / "net.data"


def _openvino(folder, w):
    return single("Add", X, Const(w)).save(folder, "net"), folder / "net.bin"


def _caffe(folder, w):
    return caffe.one_layer(folder, "Bias", "", [X], [w]), folder / "net.caffemodel"


@pytest.fixture(params=[_onnx, _openvino, _caffe])
def adder(request, tmp_path):
    """Saves a model that adds a number, and gives its path and that of its weights."""

    def save(name, number=10):
        (tmp_path / name).mkdir(parents=True)
        return request.param(tmp_path / name, np.full(2, number, np.float32))

    return save


def result(path, backend="reference"):
    return strop.Session(path, backend=backend)(X).tolist()


def moved(path, target):
    """Leaves a relative link behind."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))
    return target


@pytest.mark.parametrize(
    "name",
    [
        *("../net.data", "a/../../net.data", "{outside}/net.data", "/{outside}/net.data", "..\\net.data"),
        *("C:\\net.data", "C:net.data", "./C:net.data", "\\net.data", "\\\\?\\C:\\net.data"),
    ],
)
def test_a_name_cannot_leave_the_folder(name, tmp_path):
    _onnx(tmp_path, X)
    (tmp_path / "model" / "a").mkdir(parents=True)
    with pytest.raises(strop.ModelError, match=r"^net\.onnx: .*outside its folder"):
        strop.load(_onnx(tmp_path / "model", X, name.format(outside=tmp_path))[0])


@pytest.mark.parametrize("name", ["", ".", "a\0b", "a" * 5000, "net.data/x"], ids=range(5))
def test_a_name_that_is_no_files(name, tmp_path):
    with pytest.raises(strop.ModelError, match=r"^net\.onnx: "):
        strop.load(_onnx(tmp_path, X, name)[0])


@pytest.mark.parametrize("name", ["weights/net.data", "./weights/net.data", ".\\weights\\net.data"])
def test_weights_in_a_folder_below(name, tmp_path):
    path, weights = _onnx(tmp_path, X, name)
    moved(weights, tmp_path / "weights" / "net.data")
    assert result(path) == [[2, 4]]


def test_a_linked_folder_cannot_lead_out(tmp_path):
    _onnx(tmp_path, X)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "up").symlink_to("..")
    with pytest.raises(strop.ModelError, match="outside its folder"):
        strop.load(_onnx(tmp_path / "model", X, "up/net.data")[0])


def test_links_cannot_lead_out(adder, tmp_path):
    path, weights = adder("model")
    target = moved(weights, tmp_path / "model" / "below" / "w")
    (tmp_path / "shortcut").symlink_to("model")
    assert result(path) == result(tmp_path / "shortcut" / path.name) == [[11, 12]]
    moved(target, tmp_path / "model 2" / "w")
    with pytest.raises(strop.ModelError, match=rf"{weights.name} is a link to .*model 2.w, which is outside"):
        strop.load(path)


def test_the_hubs_cache(adder, tmp_path):
    path, weights = adder("hub/models--me--net/snapshots/c0ffee/fp32")
    blobs = tmp_path / "hub/models--me--net/blobs"
    blob = moved(weights, blobs / "1")
    assert result(path) == [[11, 12]]
    moved(path, blobs / "2")
    shared = moved(blob, tmp_path / "hub/blobs/ab/ab12")
    assert result(path) == [[11, 12]]
    moved(shared, tmp_path / "hub/token")
    with pytest.raises(strop.ModelError, match="outside its folder"):
        strop.load(path)


def test_a_link_into_a_store_finds_its_weights_there(adder, tmp_path):
    (first, weights), (second, _), link = adder("v1"), adder("v2", 20), tmp_path / "links" / "current"
    link.parent.mkdir()
    link.symlink_to(first)
    assert result(link, "native") == [[11, 12]]
    link.unlink()
    link.symlink_to(second)  # the same bytes, beside other weights
    assert result(link, "native") == [[21, 22]]
    for file in (first, weights):
        (link.parent / file.name).symlink_to(file)
    assert result(link.parent / first.name) == [[11, 12]]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
@pytest.mark.parametrize("make", ["mkfifo", "mkdir", "loop"])
def test_weights_that_are_no_file_are_not_waited_for(adder, make):
    path, weights = adder("model")
    assert result(path, "native") == [[11, 12]]  # so the cache looks at them first
    weights.unlink()
    weights.symlink_to(weights.name) if make == "loop" else getattr(os, make)(weights)
    with pytest.raises(strop.ModelError, match=rf"{weights.name}( is not a regular file|: Too many levels)"):
        strop.Session(path)


def test_an_nnpackage_cannot_link_out(tmp_path):
    for number, name in enumerate(["net.tflite", "metadata/MANIFEST"]):
        folder = package(tmp_path / f"package{number}")
        moved(folder / name, tmp_path / "elsewhere" / f"{number}" / "file")
        with pytest.raises(strop.ModelError, match="outside its folder"):
            strop.load(folder)
    folder = package(tmp_path / "models--me--net/snapshots/c0ffee")
    for number, name in enumerate(["net.tflite", "metadata/MANIFEST"]):
        moved(folder / name, tmp_path / f"models--me--net/blobs/{number}")
    assert strop.load(folder).outputs[0].shape == (2,)


NAMES = [str.upper, lambda suffix: ""]


@pytest.mark.parametrize("respelled", NAMES, ids=["upper case", "no extension"])
def test_any_path_with_weights_beside_it(adder, respelled, backend):
    path, weights = adder("mes modèles 模型")
    if weights.suffix != ".data":
        weights.rename(weights.with_name("réseau 网络" + weights.suffix.upper()))
    path = path.rename(path.with_name("réseau 网络" + respelled(path.suffix)))
    assert result(path, backend) == result(str(path), backend) == [[11, 12]]


@pytest.mark.parametrize("respelled", NAMES, ids=["upper case", "no extension"])
@pytest.mark.parametrize("suffix", [".tflite", ".circle", ".tmfile"])
def test_any_path_of_a_single_file(suffix, respelled, backend, tmp_path):
    path = tmp_path / ("mon réseau 网络" + respelled(suffix))
    if suffix == ".tmfile":
        path.write_bytes(tengine.one_node(20, [], [X]))
    else:
        b = strop.GraphBuilder()
        b.output("y", b.relu(b.input("x", X.shape)))
        strop.save(b.graph(), saved := tmp_path / f"net{suffix}")
        saved.rename(path)
    assert strop.Session(path, backend=backend)(np.float32([[-1, 2]])).tolist() == [[0, 2]]

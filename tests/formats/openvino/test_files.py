"""Files as people save them, and damaged ones."""

import numpy as np
import openvino as ov
import pytest

import strop
from tests.formats.openvino.cases import control
from tests.formats.openvino.nets import Const, Net, floats, single
from tests.formats.openvino.oracle import assert_alike, read, run_openvino

X, W = floats(2, 3), floats(3)


def sum_():
    return single("Add", X, Const(W), name="sum é")


@pytest.mark.parametrize(
    "change",
    [
        lambda xml: b"\xef\xbb\xbf" + xml.replace(b"\n", b"\r\n"),
        lambda xml: xml.replace(b'"Add"', b'"ADD"'),
        lambda xml: xml.partition(b"\n")[2],
        lambda xml: xml.replace(b"<net", b"<!--" + b"licence " * 200 + b"-->\n<net"),
        lambda xml: xml.replace(b'version="opset1"', b'version="opset6"').replace(b"<data />", b'<data junk="" />'),
    ],
)
@pytest.mark.parametrize("name", ["my modèle 模型.v1.XML", "my modèle 模型.v1"])
def test_spellings_of_a_file(change, name, tmp_path):
    net = sum_()
    net.save(tmp_path, "my modèle 模型.v1").unlink()
    (tmp_path / name).write_bytes(change(net.xml))
    assert_alike([strop.Session(tmp_path / name, backend="reference").run({"x1": X})["sum é"]], [X + W])


def test_layers_in_any_order_and_unaligned_weights(backend, tmp_path):
    net = Net()
    net.store(np.uint8([1]))
    net.result(net.add("Subtract", X, Const(W)))
    net.layers[:], net.edges[:] = net.layers[::-1], net.edges[::-1]
    assert_alike([strop.Session(net.save(tmp_path), backend=backend)(X)], [X - W])


def test_weights_are_read_only_and_watched(tmp_path):
    path = single("Add", x := floats(500), Const(x)).save(tmp_path)
    (weights,) = (value.data for value in strop.load(path).nodes[0].inputs if value.data is not None)
    assert not weights.flags.writeable
    del weights
    assert_alike([strop.Session(path)(x)], [x * 2])
    (tmp_path / "new").write_bytes(bytes(2009))
    (tmp_path / "new").replace(tmp_path / "model.bin")
    assert_alike([strop.Session(path)(x)], [x])


def test_names_order_and_metadata(tmp_path):
    model = read(single("Split", floats(4), 0, num_splits=2, outputs=2))
    model.input().set_names({"a,b"})
    for output, names in zip(model.outputs, ({"z"}, {"y", "x"}), strict=True):
        output.set_names(names)
    model.set_rt_info("cat dog", ["model_info", "labels"])
    ov.save_model(model, path := tmp_path / "named.xml")
    graph = strop.load(path)
    assert [spec.name for spec in (*graph.inputs, *graph.outputs)] == ["a,b", "z", "x"]
    assert graph.metadata["model_info/labels"] == "cat dog"
    assert strop.Session(path, outputs=["y"])(np.float32([1, 2, 3, 4])).tolist() == [3, 4]


@pytest.mark.parametrize(("version", "dtype"), [(10, np.float32), (11, np.float16)])
def test_float16_at_the_boundary(version, dtype, backend, tmp_path):
    net = single("Add", X.astype(np.float16), Const(W.astype(np.float16)), version=version, precision="FP16")
    session, x = strop.Session(path := net.save(tmp_path), backend=backend), X.astype(dtype)
    assert_alike([session(x)], *run_openvino(path, [x]), 1e-3)


def test_one_error_lists_every_missing_operator(tmp_path):
    net, body = Net(), Net()
    x = net.add("Inverse-14", net.add("Swish", X))
    net.layers[1].set("version", "extension")
    net.add("CTCLoss-4", x)  # nothing needs it
    y = net.add("TensorIterator", x)
    (result,) = body.result(body.add("NMSRotated-13", inner := body.input(X)))
    net.attach(body, [control.link(0, inner)], [control.link(1, result)])
    net.result(y)
    with pytest.raises(strop.UnsupportedError, match=r"have: Inverse, NMSRotated, Swish \(an extension\)$"):
        strop.load(net.save(tmp_path))


def test_a_users_own_operator(backend, tmp_path):
    strop.register_op("OpenVinoTimes", lambda x, by: x, lambda x, by: x * float(by))
    assert_alike([strop.Session(single("OpenVinoTimes", X, by=3).save(tmp_path), backend=backend)(X)], [X * 3])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</net>", "", "XML is damaged"),
        ("net", "svg", "its root is <svg>"),
        ('version="11"', 'version="12"', "IR version 12"),
        ('offset="8"', 'offset="9"', r"layer 1 'n1' \(Const\): its 12 bytes at offset 9 lie outside the 20"),
        ('offset="8"', 'offset="-4"', "lie outside"),
        ('offset="8"', 'offset="x"', "'offset' cannot be 'x'"),
        ('size="12"', 'size="8"', r"8 bytes do not hold a constant of type f32 and shape \[3\]"),
        ('shape="3"', 'shape="4000000000,4000000000"', "do not hold"),
        ("<dim>2", "<dim>-2", "'-2' is not a size"),
        ('shape="2,3"', 'shape="2,4"', r"\(Add\)"),
        ('"f32" shape="3"', '"u3" shape="3"', "element type 'u3'"),
        ('from-layer="1"', 'from-layer="9"', "names a port that does not exist"),
        ('from-layer="1" from-port="0"', 'from-layer="2" from-port="2"', "depends on its own result"),
        ('to-port="1"', 'to-port="0"', "two edges lead to"),
        ('layer id="1"', 'layer id="0"', "two layers have the id 0"),
        ('"Add"', '"ReLU"', "does not know: input 1"),
    ],
)
def test_damage_is_named(old, new, message, tmp_path):
    path = sum_().save(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(strop.StropError, match=r"^model\.xml: .*" + message):
        strop.load(path)


def test_weights_that_are_not_there(tmp_path):
    path = sum_().save(tmp_path)
    with pytest.raises(strop.ModelError, match="must be given as a path"):
        strop.load(path.read_bytes())
    path.with_suffix(".bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(strop.ModelError, match="git lfs pull"):
        strop.load(path)
    path.with_suffix(".bin").unlink()
    with pytest.raises(strop.ModelError, match=r"cannot read .*model\.bin"):
        strop.load(path)
    assert strop.load(single("ReLU", X).xml).outputs[0].shape == (2, 3)

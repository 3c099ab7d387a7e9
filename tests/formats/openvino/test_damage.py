"""Each kind of damage, with the error that names it."""

import re

import numpy as np
import pytest

import strop
from tests.formats.openvino.cases import control, images, layers, movement
from tests.formats.openvino.nets import Const, Net, floats, ints, single
from tests.formats.openvino.test_files import sum_

X, IMAGE, STEPS = layers.X, layers.IMAGE, layers.STEPS
CELL = floats(2, 3), floats(2, 4), Const(floats(12, 3)), Const(floats(12, 4))


def legacy(type_, *operands, shape=(1,), **attributes):
    return single(type_, *operands, version=7, shapes=[shape], **attributes)


LAYERS = {
    # Ranks and counts
    r"input 1 must have rank 2, got float32\[5\]": single("ROIPooling", IMAGE, floats(5)),
    "input 0 must have rank 3 or more": single("MaxPool", floats(4), kernel=[2]),
    "input 0 must have rank 2 or 3": single("Col2Im", IMAGE, [4, 4], [2, 2]),
    "must hold 3 sizes or axes": single("Pad", X, [0, 1], [0, 0, 0]),
    "must hold 2 sizes or axes": single("ConvolutionBackpropData", IMAGE, floats(4, 3, 3, 2), [2, 3, 14, 7], **STEPS),
    "number of sizes or axes is 40, over the limit": single("ReduceSum", X, [0] * 40),
    "'strides' must have 2 items, got 1": single("MaxPool", IMAGE, kernel=[2, 2], strides=[1]),
    "cannot take 3 inputs": single("GRUCell", *CELL[:3]),
    "cannot take 2 inputs": single("I420toRGB", floats(1, 4, 6, 1), floats(1, 2, 3, 1)),
    # Numbers
    "'strides' cannot be '0,1'": single("MaxPool", IMAGE, kernel=[2, 2], strides=[0, 1], auto_pad="same_upper"),
    "'group' cannot be '0'": single("ShuffleChannels", IMAGE, group=0),
    "'axis' cannot be '99999999999'": single("SoftMax", X, axis=99999999999),
    "'alpha' cannot be 'nan'": single("Elu", X, alpha="nan"),
    "'ratio' cannot be '-1'": single(
        "Proposal", IMAGE, IMAGE, floats(3), post_nms_topn=1, min_size=1, feat_stride=1, base_size=1, ratio=-1
    ),
    "must fit in 64 bits": single("Unsqueeze", X, [np.nan]),
    "must be at least 1, got 0": single("AdaptiveAvgPool", IMAGE, [0, 2]),
    "would have 1,000,000 prior boxes": single("PriorBox", [3, 4], [30, 50], fixed_size=9, density=1000),
    # What would give an answer, and a wrong one
    "min must not be above max": single("Clamp", ints(3), min="inf", max=0),
    "the second input": single("Add", X, floats(3, 1), auto_broadcast="none"),
    "num_splits is 4, but it has 2 outputs": single("Split", X, -1, num_splits=4, outputs=2),
    "must rise from 0": single("Broadcast", floats(2, 2), [2, 2], [1, 0], mode="explicit"),
    r"axes \[1, -2\] repeat": single("Slice", X, [0, 0], [1, 1], [1, 1], [1, -2]),
    "batch_dims cannot be 2": single("Gather", X, ints(2, 3), 1, batch_dims=2),
    "must start with 1": single("SpaceToBatch", IMAGE, [2, 1, 1, 1], [0] * 4, [0] * 4),
    "axis 0 of the bias": single("GRUCell", *CELL, Const(floats(16))),
    "axis 1 of the recurrent weights": single("GRUCell", *CELL, hidden_size=5),
    "clip must not be negative": single("GRUCell", *CELL, clip=-1),
    "axis 1 of the regions": single("ROIAlign", IMAGE, images.LISTED, ints(6)),
    "a complex input": single("DFT", X, [0]),
    "beyond the window": single("STFT", floats(30), floats(9), 8, 3),
    "cannot broadcast": single("FakeQuantize", movement.X, [0.0, 1.0], [1.0] * 3, 0.0, 1.0, levels=256),
    # Legacy layers
    "'coeff' must have 2 items": legacy("Eltwise", X, X, coeff=[1]),
    "rounding_type must be one of ceil, floor": legacy("Pooling", IMAGE, kernel=[2, 2], rounding_type="flor"),
    "region must be one of across, same": legacy("Norm", IMAGE, region="acros"),
    r"shape \[1\] of port 1 does not suit": legacy("Split", X),
    "no axis 7": legacy("Crop", X, axis=[7], offset=[0]),
    "cannot resize": legacy("Resample", floats(1, 2, 0, 3), shape=(1, 2, 2, 6)),
}


@pytest.mark.parametrize("message", LAYERS)
def test_an_unsuitable_layer_is_named(message, tmp_path):
    with pytest.raises(strop.StropError, match=r"^model\.xml: layer \d+ 'n\d+' \(\w+\): .*" + message):
        strop.load(LAYERS[message].save(tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('stride="1"', 'stride="0"', "side by side"),
        ('part_size="1"', 'part_size="2"', "side by side"),
        ('<input external_port_id="1"', '<input external_port_id="-1"', "nothing is given for layer 1"),
        (
            '<input external_port_id="1" internal_layer_id="1"',
            '<input external_port_id="1" internal_layer_id="0"',
            "twice",
        ),
        ('<output external_port_id="3"', '<output external_port_id="2"', "each of its 3 outputs once"),
        ('<output external_port_id="3"', '<outlet external_port_id="3"', "each of its 3 outputs once"),
    ],
)
def test_a_damaged_port_map(old, new, message, tmp_path):
    path = control.CASES[2].net.save(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(strop.StropError, match=r"layer 2 'n2'.*" + message):
        strop.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "iso-8859-1"])
@pytest.mark.parametrize(
    "doctype",
    [
        "",
        "<!DOCTYPE net>",
        '<!DOCTYPE net [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]>',
        '<!DOCTYPE net [<!ENTITY a SYSTEM "model.bin">]>',
        '<!DOCTYPE net [<!ATTLIST port names CDATA "for each port">]>',
        '<!DOCTYPE net SYSTEM "model.bin">',
    ],
    ids=range(6),
)
def test_nothing_is_expanded_in_any_encoding(doctype, encoding, tmp_path):
    path, declared = sum_().save(tmp_path), re.sub("-sig|-be", "", encoding)
    text = path.read_text().replace("?>", f' encoding="{declared}"?>{doctype}')
    path.write_bytes(("\ufeff" * encoding.endswith("be") + text).encode(encoding))
    if doctype.count(" ") < 2:
        assert strop.load(path).outputs[0].name == "sum é"
    else:
        with pytest.raises(strop.ModelError, match="may declare XML entities, and strop expands none"):
            strop.load(path)


def nested(depth):
    net = Net()
    body = nested(depth - 1) if depth else None
    out = net.add("TensorIterator" if body else "Abs", floats(2), shapes=[(2,)])
    if body:
        net.attach(body, [control.link(0, 0)], [control.link(1, 2)])
    net.result(out)
    return net


def overlapping(count):
    net, place = Net(), {"size": 1 << 16, "shape": 1 << 15, "element_type": "f16"}
    net.store(np.zeros(1 << 17, np.uint8))
    net.result(*(net.add("Const", offset=2 * i, **place) for i in range(count)))
    return net


@pytest.mark.parametrize(
    ("net", "variable", "value"),
    [
        (lambda: nested(3), "NESTING", "2"),
        (lambda: single("Abs", floats(1, 1, 1)), "RANK", "2"),
        (lambda: single("Abs", floats(1)), "NODES", "2"),
        (lambda: overlapping(150), "FOLDING", "0"),
    ],
)
def test_limits_are_the_shared_ones(net, variable, value, tmp_path, monkeypatch):
    path = net().save(tmp_path)
    assert strop.load(path).outputs
    monkeypatch.setenv(f"STROP_MAX_{variable}", value)
    with pytest.raises(strop.ModelError, match=f"over the limit .* STROP_MAX_{variable}"):
        strop.load(path)


def test_nested_metadata_does_not_multiply_a_long_name(tmp_path):
    path = sum_().save(tmp_path)
    entries = "".join(f'<e{i} value="x"/>' for i in range(100))
    path.write_text(
        path.read_text().replace("</net>", f'<rt_info><a name="{"a" * 9999}">{entries}</a></rt_info></net>')
    )
    assert sum(map(len, strop.load(path).metadata)) < path.stat().st_size

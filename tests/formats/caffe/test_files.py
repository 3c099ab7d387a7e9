"""Networks as users have them on disk, and damaged ones."""

import numpy as np
import pytest

import strop
from strop.files.model_file import ModelFile
from strop.formats.caffe.read.weights import blobs_by_layer
from tests.formats.caffe.helpers import blob, caffemodel, declared, field, layer, normal, one_layer, run, saved, varint

X, W, BIAS = normal((1, 3, 2, 2), (4, 12), (4,))
Y = np.maximum(X.reshape(1, -1) @ W.T + BIAS, 0)
WEIGHTS = {"fc": [W, BIAS], "only in training": [W]}
NEW = (
    declared([X.shape])
    + layer("InnerProduct", "inner_product_param { num_output: 4 weight_filler { type: 'xavier' } }", name="fc")
    + layer("ReLU", "", ["y"], ["y"])
)
OLD = """name: "old" input: "x0" input_dim: 1 input_dim: 3 input_dim: 2 input_dim: 2
layers { name: "fc" type: INNER_PRODUCT bottom: "x0" top: "y" blobs_lr: 1 inner_product_param { num_output: 4 } }
layers { name: "relu" type: RELU bottom: "y" top: "y" }
"""


def is_right(path, **options):
    (y,) = run(path, [X], **options)
    return np.allclose(y, Y, atol=1e-5)


@pytest.mark.parametrize("text", [NEW, OLD], ids=["new", "old"])
@pytest.mark.parametrize("old_weights", [False, True])
def test_either_syntax_from_either_path(text, old_weights, tmp_path):
    (tmp_path / "net.caffemodel").write_bytes(caffemodel(WEIGHTS, old_weights))
    assert is_right(saved(tmp_path, text))
    assert is_right(tmp_path / "net.caffemodel")


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + NEW.replace("\n", "\r\n").encode(),
        b"# A long licence.\r\n" * 60 + NEW.encode(),
        ("# 人脸检测\n" + NEW).encode("gbk"),
        ('name: "a # in a name"\n' + "#" * 600 + "\n" + NEW).encode(),
        NEW.replace(" {", ": <").replace("}", ">;").replace("num_output: 4", "num_output: 0x4,").encode(),
    ],
    ids=["bom and crlf", "long comment", "gbk comment", "late layer", "other punctuation"],
)
def test_prototxts_as_people_save_them(data, tmp_path):
    (tmp_path / "réseau 网络.CAFFEMODEL").write_bytes(caffemodel(WEIGHTS))
    (tmp_path / "réseau 网络.PROTOTXT").write_bytes(data)
    assert is_right(tmp_path / "réseau 网络.PROTOTXT")
    assert is_right(tmp_path / "réseau 网络.CAFFEMODEL")


def test_files_with_different_names_find_each_other(tmp_path):
    deploy, trained = saved(tmp_path, NEW, stem="deploy"), tmp_path / "iter_1000.caffemodel"
    saved(tmp_path, "not this one", stem="train_val")
    saved(tmp_path, NEW, {"fc": [-W, BIAS]}, stem="another")
    trained.write_bytes(caffemodel(WEIGHTS))
    assert is_right(deploy)
    assert is_right(trained)
    (tmp_path / "iter_2000.caffemodel").write_bytes(caffemodel(WEIGHTS))
    with pytest.raises(strop.ModelError, match=r"iter_1000\.caffemodel, iter_2000\.caffemodel"):
        strop.load(deploy)


def test_the_cache_notices_a_better_partner(tmp_path):
    deploy = saved(tmp_path, NEW, stem="deploy")
    (tmp_path / "iter_1000.caffemodel").write_bytes(caffemodel({"fc": [-W, BIAS]}))
    strop.Session(deploy)
    assert strop.Session(deploy).from_cache
    (tmp_path / "deploy.caffemodel").write_bytes(caffemodel(WEIGHTS))
    assert np.allclose(strop.Session(deploy)(X), Y, atol=1e-5)


def test_half_a_model_is_refused(tmp_path):
    for model in (saved(tmp_path, NEW), NEW.encode()):
        with pytest.raises(strop.ModelError, match=r"no weights.*\.caffemodel"):
            strop.Session(model, shapes={"x0": (2, 3, 2, 2)})
    with pytest.raises(strop.ModelError, match=r"\.prototxt"):
        strop.load(caffemodel(WEIGHTS))
    (tmp_path / "net.caffemodel").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(strop.ModelError, match="Git LFS"):
        strop.load(tmp_path / "net.prototxt")


def test_new_weights_reach_a_cached_network(tmp_path):
    path = saved(tmp_path, NEW, {"fc": [W * 0, BIAS * 0]})
    assert not strop.Session(path)(X).any()
    (tmp_path / "net.caffemodel").unlink()
    np.testing.assert_allclose(strop.Session(saved(tmp_path, NEW, WEIGHTS))(X), Y, atol=1e-5)


def test_every_encoding_of_a_blob(tmp_path):
    numbers, shape = np.array([1.5, -2, 3]), field(7, field(1, 3))
    encodings = [
        b"".join(varint(5 << 3 | 5) + np.float32(x).tobytes() for x in numbers),
        field(8, numbers.tobytes()),
        field(10, 2) + field(12, numbers.astype(np.float16).tobytes()),
    ]
    for encoded in encodings:
        x = np.ones((1, 3), np.float32)
        assert run(one_layer(tmp_path, "Scale", "", [x], [shape + encoded]), [x])[0].tolist() == [[1.5, -2, 3]]


def test_weights_are_views_of_the_file_s_bytes(tmp_path):
    saved(tmp_path, NEW, WEIGHTS)
    data = ModelFile.open(tmp_path / "net.caffemodel").data
    assert np.shares_memory(blobs_by_layer(data)["fc"][0], np.frombuffer(data, np.uint8))


def test_blobs_change_in_place_and_those_left_over_are_outputs():
    text = declared([(2,)]) + layer("Power", "power_param { shift: 1 }", ["x0"], ["z"])
    text += layer("Power", "power_param { scale: 10 }", ["z"], ["before"]) + layer("ReLU", "", ["z"], ["z"])
    text += layer("AbsVal", "", ["x0"], ["unwanted"]) + layer("Silence", "", ["unwanted"], [])
    results = strop.Session(text.encode(), backend="reference").run({"x0": [-3, 1]})
    assert [(name, y.tolist()) for name, y in results.items()] == [("before", [-20, 20]), ("z", [0, 2])]


def test_only_the_test_phase_is_read():
    text = layer("Data", "include { phase: TRAIN }", [], ["x0"]) + layer("Accuracy", 'include { stage: "val" }')
    text += layer("MemoryData", "memory_data_param { batch_size: 2 channels: 1 height: 3 width: 4 }", [], ["x0"])
    text += layer("SoftmaxWithLoss", "exclude { phase: TEST }") + layer("ReLU", "include { phase: TEST }")
    assert [(spec.name, spec.shape) for spec in strop.load(text.encode()).outputs] == [("y", (2, 1, 3, 4))]


def test_inputs_take_other_shapes(tmp_path):
    body = layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }")
    body += layer("Reshape", "reshape_param { shape { dim: 1 dim: -1 } }", ["y"], ["z"])
    fixed = layer("Input", "input_param { shape { dim: [1, 1, 5, 5] } }", [], ["x0"]) + body
    assert strop.load(fixed.encode(), shapes={"x0": (3, 1, 8, 5)}).outputs[0].shape == (3, 8)
    assert run(('input: "x0"\n' + body).encode(), normal((1, 1, 8, 5)))[0].shape == (1, 8)


def test_fixed_fillers_stand_in_for_weights(tmp_path):
    options = "num_output: 1 kernel_size: 4 stride: 2 pad: 1 bias_term: false weight_filler { type: 'bilinear' }"
    text = declared([(1, 1, 2, 2)]) + layer("Deconvolution", f"convolution_param {{ {options} }}")
    text += layer("Scale", "scale_param { filler { value: 2 } }", ["y"], ["y"], "twice")
    (y,) = run(saved(tmp_path, text, WEIGHTS), [np.array([[[[0, 4], [0, 4]]]], np.float32)])
    assert y[0, 0, 1].tolist() == [0, 2, 6, 6]


def test_a_layer_of_ones_own():
    strop.register_op("CaffeTestShift", lambda x, **_: x, lambda x, by, sizes: x + by * sum(sizes))
    text = declared([(1,)]) + layer("CaffeTestShift", "shift_param { by: 0.5 sizes: 2 sizes: 4 }")
    assert run(text.encode(), [[1]])[0].tolist() == [4]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (NEW + layer("Python") + layer("Yolo"), strop.UnsupportedError, "does not have: Python, Yolo$"),
        (NEW + layer("ImageData"), strop.UnsupportedError, "deploy prototxt"),
        (
            NEW.replace("num_output: 4", "num_output: 4 sparse: 1"),
            strop.UnsupportedError,
            r"'fc' \(InnerProduct\).*sparse",
        ),
        (
            NEW.replace("num_output: 4", "num_output: 5"),
            strop.ModelError,
            r"blob 0 must have shape \[5, 12\], but has \[4, 12\]",
        ),
        (NEW.replace("num_output: 4", "num_output: four"), strop.ModelError, "num_output must be a 32-bit integer"),
        (NEW.replace("num_output: 4", "num_output: 4 bias_term: false"), strop.ModelError, "takes 1 blobs"),
        (NEW.replace('"fc"', '"fc2"'), strop.ModelError, "the caffemodel lacks its blob 0"),
        (NEW + layer("ReLU", "", ["nowhere"]), strop.ModelError, "no earlier layer gives its input 'nowhere'"),
        (NEW + layer("ReLU", "", ["y", "y"]), strop.UnsupportedError, "does not know: input 1"),
        (NEW + layer("Eltwise", "", ["y", "x0"]), strop.ModelError, "shapes must agree"),
        (NEW[:-3], strop.ModelError, "line 6 .* got the end"),
        (NEW + "a {" * 5000, strop.ModelError, "line 7 .* STROP_MAX_NESTING"),
        ('layers { layer { name: "a" type: "conv" } }', strop.UnsupportedError, "upgrade_net_proto_text"),
        # Each of these would otherwise give an answer, and a wrong one.
        (NEW + layer("ReLU", "relu_parm { negative_slope: 1 }", tops="z"), strop.UnsupportedError, "know: relu_parm"),
        (NEW + layer("ReLU", tops="z").replace("layer", "lyer"), strop.ModelError, "called 'lyer'"),
        (NEW + layer("ReLU"), strop.ModelError, "an earlier layer gives its output 'y' too"),
        (NEW + layer("Silence", "", "y", ""), strop.ModelError, "no outputs"),
        (NEW + layer("ReLU", "name: 'again'", tops="z"), strop.ModelError, "layer 2: name must be given only once"),
        (NEW.replace("dim: 3", "dim: -3"), strop.ModelError, r"cannot have the shape \[1, -3, 2, 2\]"),
        *(
            (NEW + layer(kind, options, tops="z"), strop.ModelError, rf"layer 2 'it' \({kind}\): .*{message}")
            for kind, options, message in [
                ("ELU", "elu_param { alpha: nan }", "alpha must be a number"),
                ("Clip", "clip_param { min: 1 max: 0 }", "min must not be above max"),
                ("Pooling", "pooling_param { kernel_size: 1 pad: 1 }", "larger than its padding"),
                ("Reshape", "reshape_param { shape { dim: -1 } num_axes: 5 }", "does not have 5 axes"),
                ("Interp", "interp_param { height: 4 }", "both a height and a width"),
                ("Deconvolution", "convolution_param { num_output: 4 group: 3 kernel_size: 1 }", "form 3 groups"),
                (
                    "Convolution",
                    "convolution_param { num_output: 999999999 kernel_size: 1 weight_filler {} }",
                    "FOLDING",
                ),
            ]
        ),
    ],
    ids=lambda x: x[-30:] if isinstance(x, str) else "",
)
def test_errors_name_the_cause(text, error, message, tmp_path):
    with pytest.raises(error, match=message):
        strop.load(saved(tmp_path, text, WEIGHTS))


@pytest.mark.parametrize(
    ("blobs", "message"),
    [
        ([blob(W)[:-1]], "cut short"),
        ([field(7, field(1, 5)) + field(5, bytes(8))], r"a blob is float32\[5\], but has 8 bytes"),
        ([field(7, field(1, 0) + field(1, 2**63))], "but has 0 bytes"),
        ([field(7, field(1, b"\1" * 99)) + field(5, bytes(4))], "STROP_MAX_RANK"),
        ([field(10, 9) + field(12, bytes(4))], "unknown type"),
    ],
)
def test_a_damaged_blob_is_named(blobs, message, tmp_path):
    with pytest.raises(strop.ModelError, match=r"^net\.prototxt: the caffemodel's layer 0 'fc': .*" + message):
        strop.load(saved(tmp_path, NEW, {"fc": blobs}))


def test_too_many_layers_are_refused_before_they_are_parsed(monkeypatch):
    monkeypatch.setenv("STROP_MAX_NODES", "1")
    with pytest.raises(strop.ModelError, match="the number of layers is 2, over the limit of 1"):
        strop.load(NEW.encode() + b"}")

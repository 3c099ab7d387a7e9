import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

import strop
from tests.formats.models import DOUBLER, model


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def zipped(name):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(name, b"\x80\x02}q\x00.")

    return written(write)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 1234\n"
NOT_MODELS = [
    (b"", "it is empty"),
    (POINTER, "Git LFS pointer.*git lfs pull"),
    (b"\xef\xbb\xbf" + POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
    (b"\n\n\n<!DOCTYPE html>\n<html lang='en'>", "HTML page: download the raw file"),
    (b"<HTML><HEAD>", "HTML page"),
    (zipped("archive/data.pkl"), "PyTorch checkpoint.*torch.export.save"),
    (pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2), "PyTorch checkpoint"),  # how its older files begin
    (pickle.dumps({"weights": [1.0]}), "pickle"),
    (zipped("metadata.json"), "Keras"),
    (zipped("model.onnx"), "archive: unpack"),
    (gzip.compress(DOUBLER), "archive: unpack"),
    (b"\x89HDF\r\n\x1a\n" + bytes(20), "HDF5"),
    ((264).to_bytes(8, "little") + b'{"w":{"dtype":"F32"}}', "safetensors"),  # its first byte is also ONNX's
    (b"GGUF\x03\0\0\0", "GGUF"),
    (written(lambda file: np.save(file, np.zeros(3))), "NumPy data"),
    (written(lambda file: np.savez(file, x=np.zeros(3))), "NumPy data"),
    (written(lambda file: Image.new("RGB", (2, 2)).save(file, "BMP")), "a picture"),
    (b'{\n "model_type": "bert"}', "JSON"),
    (b"rabbit\ncat\n", "text, not a model"),
    ('layer { name: "a" }'.encode("utf-16"), "save it as UTF-8"),
    (bytes(100), "reads ONNX, TFLite, Circle"),
]


@pytest.mark.parametrize(("content", "message"), NOT_MODELS, ids=[message for _, message in NOT_MODELS])
def test_a_file_that_is_no_model_is_told_for_what_it_is(tmp_path, content, message):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    for _ in range(2):
        with pytest.raises(strop.StropError, match=rf"^model\.onnx: (?!model).*?{message}"):
            strop.Session(path)


@pytest.mark.parametrize("name", ["my model.ONNX", "modèle", "模型.tflite"])
def test_the_name_plays_no_part(tmp_path, backend, name):
    (tmp_path / name).write_bytes(DOUBLER)
    assert strop.Session(str(tmp_path / name), backend=backend)([1, 2]).tolist() == [2, 4]


def test_paths_that_are_not_files(tmp_path):
    (tmp_path / "net.onnx").write_bytes(DOUBLER)
    with pytest.raises(strop.ModelError, match=r"folder.*net\.onnx"):
        strop.Session(tmp_path)
    with pytest.raises(strop.ModelError, match=r"other\.onnx: there is no such file"):
        strop.Session(tmp_path / "other.onnx")
    with pytest.raises(strop.InputError, match=r"must be a path, bytes, .* got int"):
        strop.load(3)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(strop.ModelError, match="not a regular file"):
        strop.load(tmp_path / "pipe")


def test_external_data_that_is_a_pointer(tmp_path):
    proto = model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.ones(4, np.float32))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    (tmp_path / "m.data").write_bytes(POINTER)
    with pytest.raises(strop.ModelError, match=r"'m\.data' is a Git LFS pointer"):
        strop.load(tmp_path / "m.onnx")

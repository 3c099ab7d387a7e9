"""Tells what a file is from its first bytes. Its name plays no part."""

import re

from strop.errors import ModelError, StropError, UnsupportedError
from strop.files.model_file import LFS_ADVICE, LFS_POINTER

HEAD = 512
_TEXT = rb"(\xef\xbb\xbf)?\s*"

# A net's name and then a layer, new or old; or a layer at once.
CAFFEMODEL = rb"\n[\0-\x7f][^\0-\x1f]*(\xa2\x06|[\x12\x1a])|\xa2\x06|\x12[\x80-\xff]*[\x01-\x7f][\x12\x1a\x22]"
_COMMENTS = _TEXT + rb"(#[^\n]*+\s*+)*+"
# A layer, or else comments that run up to a net's first field or fill the whole head.
_PROTOTXT = rb"[^\0\x08]*\blayers?\s*:?\s*[{<]|(?=.{512})" + _COMMENTS + rb"((name|input)\s*:\s*[\"']|\w{0,9}\Z)"


def _not_a_model(what: str) -> StropError:
    return ModelError(f"it is {what}")


def _foreign(what: str, advice: str = "convert it to ONNX or TFLite") -> StropError:
    return UnsupportedError(f"it is {what}, which strop does not read: {advice}")


# The first pattern that matches gives the package that reads the file, or the reason that none does.
# Protocol buffers have no signature, so those formats come last.
_SIGNATURES: list[tuple[bytes, str | StropError]] = [
    (rb".{4}(TFL3|CIR0)", "tflite"),
    (rb".{4}ORTM", "onnx"),
    (rb"\Z", _not_a_model("empty")),
    (LFS_POINTER, _not_a_model(LFS_ADVICE)),
    (rb"/annex/objects/", _not_a_model("a git-annex pointer: run `git annex get`")),
    (
        rb"(?i)" + _TEXT + rb"(<\?xml[^>]*>\s*)?(<!--.*-->\s*)?<(!doctype html|html|head|body)",
        _not_a_model("an HTML page: download the raw file, and not the page that shows it"),
    ),
    (rb"PK\x03\x04.*(/data/(weights|constants|sample_inputs|aotinductor)/|/archive_format|/model\.json)", "pytorch"),
    (
        rb"PK\x03\x04.{26}serialized_(exported_program|state_dict)",
        UnsupportedError("it is an old .pt2 file, whose weights are a pickle: save it again with a newer PyTorch"),
    ),
    (
        rb"PK\x03\x04.*(/data\.pkl|/\.data/|/code/)|\x80\x02\x8a\x0a\x6c\xfc\x9c\x46",
        _foreign("a PyTorch checkpoint", "save the model with torch.export.export and torch.export.save"),
    ),
    (rb"PK\x03\x04.{26}[^\0]*\.npy|\x93NUMPY", _not_a_model("NumPy data, not a model")),
    (rb"PK\x03\x04.{26}metadata\.json", _foreign("a Keras model")),
    (rb"\x89HDF", _foreign("an HDF5 file, such as Keras saves")),
    (rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|BZh\d1AY|7z\xbc\xaf|.{257}ustar", _not_a_model("an archive: unpack it first")),
    (rb"\x80[\x02-\x05]", _foreign("a Python pickle", "export the model to ONNX")),
    (
        rb".{4}\0{4}\{\s*\"",
        UnsupportedError(
            "it is a safetensors file, with weights and no graph: export the model to ONNX, or open a language model's"
            " folder with strop.LanguageModel"
        ),
    ),
    (rb"GGUF", UnsupportedError("it is a GGUF file: open it with strop.LanguageModel, or run `strop chat` on it")),
    (rb".{4}ET\d\d", _foreign("an ExecuTorch program", "save the exported program with torch.export.save")),
    (rb"7767517\s", _foreign("an ncnn model")),
    (rb"\x08\x01\x12[\x80-\xff]", _foreign("a TensorFlow SavedModel")),
    (rb"(?i)" + _TEXT + rb"<(\?xml|!--|!doctype net|net\b)", "openvino"),
    (rb"(\xff\xfe|\xfe\xff\0)(\s\0)*<", "openvino"),  # in UTF-16
    (rb"\xff\xfe|\xfe\xff", _not_a_model("text in UTF-16: if it is a model, save it as UTF-8")),
    (rb"\x02\0{5}", "tengine"),
    (_PROTOTXT + b"|" + CAFFEMODEL, "caffe"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\0{4}|RIFF.{4}WEBP", _not_a_model("a picture, not a model")),
    (_TEXT + rb"(\{\s*\"|\[\s*[\"{])", _not_a_model("JSON text, not a model")),
    (rb"[^\0-\x08\x0e-\x1f]*\Z", _not_a_model("text, not a model")),
    (rb"[\x08\x12\x1a\x22\x28\x32\x3a\x42\x72]", "onnx"),  # the tags of ModelProto's fields
]


def matches(pattern: bytes, data: memoryview) -> bool:
    return re.match(pattern, bytes(data[:HEAD]), re.DOTALL) is not None


def identify(data: memoryview) -> str:
    """The name of the package in `strop.formats` that reads these bytes."""
    unknown = _not_a_model(
        "not a model that strop recognises: it reads ONNX, TFLite, Circle, .pt2, OpenVINO IR, Tengine and Caffe"
    )
    found = next((found for pattern, found in _SIGNATURES if matches(pattern, data)), unknown)
    if isinstance(found, StropError):
        raise type(found)(*found.args)  # a copy, since callers add the file's name
    return found

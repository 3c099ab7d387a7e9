"""All the cases, and the operators that have none."""

from fnmatch import fnmatchcase

from benchmarks.operators import onnx_classical, onnx_contrib, onnx_standard, tflite_builtins
from benchmarks.operators.case import Case
from benchmarks.operators.onnx_models import OnnxCase, with_free_sizes
from strop.formats.onnx import read as onnx
from strop.formats.tflite import read as tflite

# On strings, which Python handles one at a time, these are timed but may be slow.
ON_TEXT = {
    "Cast",
    "RegexFullMatch",
    "StringSplit",
    "ai.onnx.ml.LabelEncoder",
    "com.microsoft.MurmurHash3",
    "com.microsoft.Tokenizer",
    "HASHTABLE_FIND",
}

_REASONS = {
    "ONNX Runtime does not run it on a CPU": """ImageDecoder DequantizePacked Expm1 Log1p com.microsoft.BiasSplitGelu
        com.microsoft.GemmFastGelu com.microsoft.QLinearReduceMean com.microsoft.SimplifiedLayerNormalization
        MemcpyFromHost MemcpyToHost ai.onnx.preview.training.*""",
    "LiteRT does not run it": "GRU INSTANCE_NORM RMS_NORM ROPE MaxPoolingWithArgmax2D MaxUnpooling2D",
    "only ONNX Runtime's optimizer writes it, for one CPU; it is read as the plain operator": "com.microsoft.nchwc.*",
    "its input is one Python dictionary, and no tensor": "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer",
    "it runs a whole language model, and is no single step": "com.microsoft.*Search",
    "it is done when the model is read": "Constant DENSIFY",
}


def _onnx_cases(scale: int) -> list[OnnxCase]:
    return [case for module in (onnx_standard, onnx_contrib, onnx_classical) for case in module.cases(scale)]


def cases(scale: int, *, free: bool = False) -> list[Case]:
    """With `free`, ONNX models do not state the sizes that depend on the scale."""
    found = _onnx_cases(scale)
    if free:
        found = list(map(with_free_sizes, found, _onnx_cases(scale + 1)))
    return [*(case.ready() for case in found), *tflite_builtins.cases(scale)]


def without_a_case() -> list[str]:
    """The operators that the readers know, and that no case runs."""
    raced = {(case.format, name) for case in cases(1) for name in case.operators}
    known = [("ONNX", name) for name in onnx.OPERATORS]
    known += [("TFLite", name) for name in (*tflite.BUILTINS, *tflite.CUSTOM)]
    return sorted(name for format_, name in known if (format_, name) not in raced)


def reason_for(name: str) -> str | None:
    return next((why for why, names in _REASONS.items() if any(fnmatchcase(name, x) for x in names.split())), None)

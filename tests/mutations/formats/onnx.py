"""ONNX models from the tests of single operators and of control flow, with their messages altered."""

from tests.formats.onnx import (
    test_classical,
    test_contrib,
    test_control,
    test_decoders,
    test_features,
    test_microsoft,
    test_operators,
    test_quantized,
    test_search,
)
from tests.formats.onnx.helpers import parsed
from tests.mutations.protobufs import mutated

__all__ = ["ORIGINALS", "mutated"]

_CASES = [
    *test_operators.OLDER,
    *test_operators.SPATIAL,
    *test_operators.SHAPES,
    *test_operators.RECURRENT,
    *list(test_operators._resizes())[::5],
    *test_microsoft.CASES,
    *test_quantized.EXACT,
    *test_quantized.ROUNDED,
    *test_classical.CASES,
    *test_features.CASES,
    *test_contrib.CASES,
    *test_search.CASES[::3],
    *test_decoders.CASES,
]
_PROGRAMS = ["WHILE", "GROWING", "SCAN", "COLLECTING", "KNOWN_SEQUENCE", "MAYBE", "FUNCTIONS"]

ORIGINALS = [(model, tuple(feeds.values())) for model, feeds in (case.values for case in _CASES)]
ORIGINALS += 4 * [(parsed(getattr(test_control, name)), ()) for name in _PROGRAMS]

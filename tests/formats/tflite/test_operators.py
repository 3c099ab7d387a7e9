"""Every operator against LiteRT's reference kernels."""

import pytest
from ai_edge_litert.schema_py_generated import BuiltinOperator

from strop.formats.tflite.read import BUILTINS, CUSTOM, REFUSED
from tests.formats.tflite.cases import (
    audio,
    control,
    elementwise,
    layers,
    movement,
    quantized,
    recurrent,
    sparse,
    stablehlo,
)
from tests.formats.tflite.oracle import check

FAMILIES = audio, control, elementwise, layers, movement, quantized, recurrent, sparse, stablehlo
CASES = [case for family in FAMILIES for case in family.CASES]


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case)[:70])
def test_matches_litert(case, backend):
    check(case, backend)


def test_every_builtin_is_read_or_refused_by_name():
    names = {name for name in vars(BuiltinOperator) if name.isupper() and not name.startswith("STABLEHLO")}
    names -= {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}  # neither is an operator
    assert names - BUILTINS.keys() == names & REFUSED.keys()
    assert len(names - BUILTINS.keys()) <= 10


def test_every_operator_has_a_case():
    draws = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}  # test_edges compares their distributions
    circle = {"INSTANCE_NORM", "RMS_NORM", "ROPE", "GRU"}  # in test_circle
    unrun = {"MaxPoolingWithArgmax2D", "MaxUnpooling2D"}
    covered = {name for case in CASES for name in case.operators}
    assert {*BUILTINS, *CUSTOM} - covered == draws | circle | unrun

"""Every operator against OpenVINO."""

import pytest

from strop.formats.openvino.read import OPERATORS
from strop.formats.openvino.read.known import DECOMPRESS
from tests.formats.openvino.cases import control, elementwise, images, layers, movement
from tests.formats.openvino.oracle import check

CASES = [case for family in (control, elementwise, images, layers, movement) for case in family.CASES]


def runs():
    """The quick run has every fifth case, on the reference back end."""
    for index, case in enumerate(CASES):
        for backend in ("reference", "native"):
            slow = backend == "native" or index % 5 > 0
            yield pytest.param(case, backend, id=f"{case.name}:{index}-{backend}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(("case", "backend"), list(runs()))
def test_matches_openvino(case, backend, tmp_path):
    check(case.net, tmp_path, backend, case.tolerance)


def test_every_operator_has_a_case():
    elsewhere = {"FakeQuantize", DECOMPRESS, "ReadValue", "Assign", "RandomUniform"}  # test_quantized and test_cases
    assert OPERATORS.keys() - {name for case in CASES for name in case.operators} == elsewhere

"""The race of single operators: what it covers, and how it judges. Nothing here depends on a speed."""

import numpy as np
import pytest

from benchmarks.operators import catalogue
from benchmarks.operators.case import Case
from benchmarks.operators.racing import Result, race

WANT = np.float32([100, -50, np.nan, np.inf])


def test_every_operator_has_a_case_or_a_reason():
    assert [name for name in catalogue.without_a_case() if not catalogue.reason_for(name)] == []


def test_every_case_has_both_sizes():
    small, large = catalogue.cases(1), catalogue.cases(10, free=True)
    assert [case.operators for case in small] == [case.operators for case in large]
    assert {case.operators[0] for case in small} >= catalogue.ON_TEXT


@pytest.mark.parametrize(
    "name", ["NonMaxSuppression", "ai.onnx.ml.LabelEncoder", "NON_MAX_SUPPRESSION_V5", "BUCKETIZE"]
)
def test_some_cases_give_the_answers_of_their_peers(name):
    cases = [case for case in catalogue.cases(1, free=True) if name in case.operators][:2]
    assert [race(case, timed=False).fault for case in cases] == [None, None]


@pytest.mark.parametrize(
    ("got", "want", "rule", "is_right"),
    [
        (WANT + np.float32(0.005), WANT, {}, True),
        (WANT + np.float32(0.02), WANT, {}, False),
        (np.nan_to_num(WANT), WANT, {}, False),
        (WANT[None], WANT, {}, False),
        (WANT.astype(float), WANT, {}, False),
        (np.uint8([0, 255]), np.uint8([1, 254]), {"steps": 1}, True),
        (np.uint8([0, 255]), np.uint8([255, 0]), {"steps": 1}, False),
        (np.array(["a"], object), np.array([b"b"]), {}, False),
        (np.arange(9.0), np.arange(9.0)[::-1], {"random": True}, True),
        (np.arange(9.0) * 2, np.arange(9.0), {"random": True}, False),
    ],
)
def test_answers_are_judged_by_their_rule(got, want, rule, is_right):
    assert (Case("ONNX", ("Abs",), "", None, **rule).fault([got], [want]) is None) == is_right


def test_slow_is_over_twice_the_time_and_the_grace():
    assert [Result(ours, 100e-6).is_slow for ours in (219e-6, 221e-6)] == [False, True]

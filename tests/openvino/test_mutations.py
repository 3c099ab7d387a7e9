"""A damaged file gives one of strop's errors, or else the same results on both back ends."""

import pytest

from tests.mutations.campaign import assert_survives


@pytest.mark.parametrize(("count", "share"), [(200, 0.05), pytest.param(5000, 0.05, marks=pytest.mark.slow)])
def test_mutants(count, share):
    assert_survives("openvino", count, share)

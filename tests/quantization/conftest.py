import functools

import pytest

import strop
from strop.quantization import calibration, search, trials
from tests.cli.conftest import shell

__all__ = ["shell"]


@pytest.fixture(autouse=True)
def without_compiling(request, monkeypatch):
    """Compiling would be most of a quick test's time. Slow tests, and those that ask for `native`, do compile."""
    if "native" not in request.fixturenames and not request.node.get_closest_marker("slow"):
        for module in (calibration, search, trials):
            monkeypatch.setattr(module, "Session", functools.partial(strop.Session, backend="reference"))


@pytest.fixture
def native():
    pass

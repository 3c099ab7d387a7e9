import logging

import pytest

from tests.session.models import dense_model


@pytest.fixture
def logged(caplog):
    """Gives what the cache has logged since the last time."""
    caplog.set_level(logging.INFO, "strop.cache")
    return lambda: (caplog.text, caplog.clear())[0]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "dense.onnx").write_bytes(dense_model().SerializeToString())
    return tmp_path / "dense.onnx"

import pytest

from tests.formats.tflite.oracle import seed


@pytest.fixture(autouse=True)
def seeded():
    seed(0)

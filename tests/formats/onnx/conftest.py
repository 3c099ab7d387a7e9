import zlib
from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The long tables run whole on the reference, but the default run compiles only a fixed fifth of each."""
    for item in items:
        compiles = "native" in item.name and "onnxruntime" in item.name and item.path.parent == Path(__file__).parent
        if compiles and zlib.crc32(item.name.encode()) % 5:
            item.add_marker(pytest.mark.slow)

import gc
import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.campaigns"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_LONGEST = tuple(f"tests/{name}/" for name in ("platforms", "project", "quantization", "session", "zoo"))


def pytest_collection_modifyitems(items):
    """The slow tests that take minutes go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not (item.nodeid.startswith(_LONGEST) and item.get_closest_marker("slow")))


def pytest_collection_finish():
    """Every full collection of garbage would otherwise walk thousands of tests, and all that they import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STROP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["reference", "native"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def models():
    """A folder of real models with recorded outputs."""
    if "STROP_TEST_MODELS" not in os.environ:
        pytest.skip("STROP_TEST_MODELS does not name a folder of real models")
    return Path(os.environ["STROP_TEST_MODELS"])

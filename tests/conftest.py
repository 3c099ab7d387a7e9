import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.campaigns"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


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

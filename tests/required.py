"""A test skips without the programs that it needs. `.ci/run` installs them all, so there it fails instead."""

import os
import shutil

import pytest

from strop import StropError
from strop.session.devices import Placement


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("STROP_TEST_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"this needs {' and '.join(missing)}, which .ci/run installs")


def gpu_device():
    """The name of the adapter for tests. Where there is none, they skip or fail as for a program."""
    name = os.environ.get("STROP_TEST_DEVICE", "gpu:llvmpipe")
    try:
        Placement(name).open_gpu()
    except StropError as error:
        stop = pytest.fail if os.environ.get("STROP_TEST_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"this needs a GPU's driver, which .ci/run installs: {error}")
    return name

"""A test skips without the programs that it needs. `.ci/run` installs them all, so there it fails instead."""

import os
import shutil

import pytest


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("STROP_TEST_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"this needs {' and '.join(missing)}, which .ci/run installs")

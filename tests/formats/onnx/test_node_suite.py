"""ONNX's node tests on the native back end. Those that do not pass are listed, with reasons, in node_failures.toml."""

import random
import tomllib
from pathlib import Path

import pytest

import strop.ops.objects  # noqa: F401
from strop.formats.onnx import read as onnx_format
from strop.ops.foreign import PYTHON_FUNCTIONS
from tests.formats.onnx.suite import check, node_cases

PARTS = 6
GROUPS = tomllib.loads(Path(__file__).with_name("node_failures.toml").read_text(encoding="utf-8"))["group"]
LISTED = {f"test_{name}": group for group in GROUPS for name in group["cases"]}


def surprise(name):
    """How a case's outcome differs from what the list says, if it does."""
    group = LISTED.get(name)
    try:
        check(node_cases()[name], "native")
    except AssertionError:
        return None if group else "its results differ"
    except Exception as error:
        return repr(error)
    return "it passes, but is listed" if group else None


def test_a_sample():
    names = random.Random(0).sample(sorted(node_cases()), 30)
    assert {name: problem for name in names if (problem := surprise(name))} == {}


def test_the_list_leaves_enough():
    assert LISTED.keys() <= node_cases().keys()
    assert len(node_cases()) - len(LISTED) >= 2191


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_all(part, monkeypatch):
    names, calling_back, surprises = sorted(node_cases())[part::PARTS], set(), {}
    for key, function in PYTHON_FUNCTIONS.items():

        def watched(*inputs, function=function, **attributes):
            calling_back.add(name)
            return function(*inputs, **attributes)

        monkeypatch.setitem(PYTHON_FUNCTIONS, key, watched)
    for name in names:
        if problem := surprise(name):
            surprises[name] = problem
    passing = set(names) - LISTED.keys() - surprises.keys()
    print(f"{len(passing)} of {len(names)} pass, {len(passing - calling_back)} without calling into Python")
    assert surprises == {}
    assert 0 < len(calling_back) < 0.05 * len(names)


def test_every_operator_of_the_default_domain_is_read():
    assert [name for name in onnx_format.refused() if "." not in name] == []
    assert [onnx_format.supported()[name] for name in ("Conv", "HannWindow", "StringSplit")] == ["", "", "always"]

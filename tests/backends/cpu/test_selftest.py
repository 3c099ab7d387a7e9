from dataclasses import fields

import pytest

import strop
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.selftest import check_instructions
from strop.backends.cpu.targets import TARGETS, host_target, runs_here
from strop.runtime.system import cache_sizes


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if runs_here(target.machine)])
def test_this_cpu_agrees_with_the_portable_code(name):
    assert check_instructions(TARGETS[name]) is None


def test_an_instruction_that_disagrees_is_refused():
    class Truncating(type(host_target())):
        def nearest_integer(self, x):
            return x.to(super().nearest_integer(x).dtype)

    with pytest.raises(strop.UnsupportedError, match="rounding"):
        check_instructions(Truncating(**{field.name: getattr(host_target(), field.name) for field in fields(Target)}))


def test_cache_sizes_are_those_of_data(tmp_path):
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "1280K"), (3, "Unified", "32768K")]
    for number, facts in enumerate(caches):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, fact in zip(("level", "type", "size"), facts, strict=True):
            (folder / name).write_text(f"{fact}\n")
    assert cache_sizes(tmp_path) == {"level1": 48 << 10, "level2": 1280 << 10}
    assert cache_sizes(tmp_path / "absent") == {}

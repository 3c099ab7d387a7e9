"""`strop.export` and `strop export`: options, refusals, and the targets that can only be linked here."""

import errno
import json
import re
from pathlib import Path
from unittest.mock import Mock

import pytest

import strop
from strop.aot.platforms import PLATFORMS
from strop.backends.cpu.codegen import x86
from strop.cli import main
from strop.runtime import cpuid
from tests.aot import graphs
from tests.aot.devices import DEVICES, HOST, assert_stands_alone, shell, symbols
from tests.required import require

DIGITS = str(Path(__file__).parents[2] / "examples" / "digits.onnx")
API = ["net_plan", "net_run", "net_reset", "net_message"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_prints_sizes(tmp_path, capsys):
    folder = tmp_path / "für 你" / "out"
    command = ["export", DIGITS, "--target", "cortex-m4", "--name", "digits", "-o", str(folder)]
    assert main([*command, "--shape", "1,1,8,8"]) == 0
    sizes = dict(re.findall(r"(code|weights|arena) +([\d,]+) bytes", capsys.readouterr().out))
    assert sorted(contents(folder)) == ["CMakeLists.txt", "digits.h", "digits.o", "example.c"]
    assert f"DIGITS_ARENA_BYTES {sizes['arena'].replace(',', '')}\n" in (folder / "digits.h").read_text()
    assert main([*command, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["arena_bytes"] is None and "#define DIGITS_ARENA_BYTES" not in (folder / "digits.h").read_text()
    require("llvm-size")
    loaded = int(shell("llvm-size", folder / "digits.o").splitlines()[1].split()[0])
    assert 0 <= loaded - facts["code_bytes"] - facts["weight_bytes"] < 500  # the rest is the unwinding index


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ([], ("aarch64-linux", "armv8-a", "neon")),
        (["--cpu", "cortex-a76"], ("aarch64-linux", "cortex-a76", "neon-dotprod")),
        (["--target", "x86_64-windows", "--cpu", "znver3"], ("x86_64-windows", "znver3", "avx2-zen3")),
    ],
)
def test_the_command_says_which_target_it_wrote(options, wanted, tmp_path, capsys):
    command = ["export", DIGITS, "-o", str(tmp_path), *options]
    assert main(command) == 0
    assert "for --target {} --cpu {}, in {} instructions".format(*wanted) in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["target"], facts["cpu"], facts["instructions"]) == wanted


@pytest.mark.skipif(HOST != "x86_64-linux", reason="it takes this system's linker")
def test_a_linux_library_does_not_pass_for_a_dll(tmp_path, monkeypatch):
    require("cc")
    monkeypatch.setenv("CC", "cc")
    with pytest.raises(strop.StropError, match="Set CC to one for x86_64-windows"):
        strop.export(graphs.doubling(), tmp_path, target="x86_64-windows", shared=True)
    assert not contents(tmp_path)


def test_the_help_names_every_target(capsys):
    main(["export", "--help"])
    assert set(PLATFORMS) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "mips"}, "no target 'mips'.*cortex-m4"),
        ({"cpu": "x86-64-v3"}, "aarch64-linux has no CPU 'x86-64-v3'.*cortex-a76"),
        ({"target": "wasm32", "cpu": "native"}, "cannot be 'native'"),
        ({"target": "wasm32", "shared": True}, "no shared libraries"),
        *(({"name": name}, "the name must be") for name in ("", "2d", "a-b", "../net", "net\n", "é")),
        ({"name": "stdio"}, "standard header"),
        ({"shapes": {"y": [1]}}, "no input 'y'"),
    ],
)
def test_bad_options_write_nothing(options, message, tmp_path):
    with pytest.raises(strop.InputError, match=message):
        strop.export(graphs.doubling(), tmp_path / "out", **options)
    assert not contents(tmp_path)


def test_a_node_that_needs_python_is_refused_by_name(tmp_path):
    from onnx import TensorProto, helper

    strop.register_op("ExportedNever", lambda x: x, lambda x: x)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("ExportedNever", ["x"], ["y"], "mine", domain="own")], "g", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("own", 1)])
    with pytest.raises(strop.UnsupportedError, match=r"cannot call Python.*'mine' \(.*ExportedNever\)"):
        strop.export(model.SerializeToString(), tmp_path)


def test_a_failure_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    require("false")
    strop.export(graphs.doubling(), tmp_path)
    before = contents(tmp_path)
    for compiler, message in [("false", "could not link"), ("no-such-compiler", "Set CC to one for aarch64-linux")]:
        monkeypatch.setenv("CC", compiler)
        with pytest.raises(strop.StropError, match=message):
            strop.export(graphs.doubling([5]), tmp_path, shared=True)
    with monkeypatch.context() as patch, pytest.raises(strop.InputError, match=r"cannot write to .*No space"):
        patch.setattr("os.fsync", Mock(side_effect=[None, OSError(errno.ENOSPC, "No space left on device")]))
        strop.export(graphs.doubling([5]), tmp_path)
    (tmp_path / "CMakeLists.txt").write_bytes(mine := b"project(mine)")
    with pytest.raises(strop.InputError, match=r"CMakeLists\.txt is in the way"):
        strop.export(graphs.doubling([5]), tmp_path)
    with pytest.raises(strop.InputError, match="cannot write to"):
        strop.export(graphs.doubling([5]), tmp_path / "net.o")
    assert contents(tmp_path) == before | {"CMakeLists.txt": mine}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cortex-a53", "armv7", "riscv64"])
def test_cross_compilers_link_a_shared_library(name, tmp_path, monkeypatch):
    device = DEVICES[name]
    require(device.compiler, "llvm-readelf")
    monkeypatch.delenv("CC", raising=False)
    strop.export(graphs.convolutional("batch"), tmp_path, target=device.target, shared=True)
    assert {*API, "net_pool_start"} <= symbols(tmp_path / "libnet.so", "--dynamic", "--defined-only").keys()
    assert "TEXTREL" not in shell("llvm-readelf", "--dynamic", tmp_path / "libnet.so")


LINKERS = {
    "aarch64-android": ("cortex-a76", "ld.lld -shared --no-undefined -z text -o out"),
    "aarch64-macos": (None, "lld -flavor darwin -dylib -arch arm64 -platform_version macos 11.0 11.0 -o out"),
    "x86_64-windows": ("x86-64-v3", "lld-link /dll /noentry /nodefaultlib /export:net_run /out:out"),
    "wasm32": (None, "wasm-ld --no-entry -o out"),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", LINKERS)
def test_objects_link_with_no_library(target, tmp_path):
    cpu, command = LINKERS[target]
    require(command.split()[0])
    done = strop.export(graphs.convolutional("batch"), tmp_path, target=target, cpu=cpu)
    assert_stands_alone(tmp_path / "net.o")
    assert set(API) <= {name.lstrip("_") for name in symbols(tmp_path / "net.o", "--extern-only")}
    shell(*command.split(), "net.o", cwd=tmp_path)
    assert done.code_bytes > 1000 and (tmp_path / "out").stat().st_size > done.code_bytes // 2 + done.weight_bytes


def test_every_x86_feature_is_asked_for():
    asked = {name for bits in cpuid.FEATURE_BITS.values() for name in bits}
    assert {name for target in x86.TARGETS[:-1] for name in target.machine.features} == asked


def test_the_same_model_gives_the_same_files(tmp_path):
    for folder in "ab":
        strop.export(graphs.selecting(), tmp_path / folder, target=HOST if HOST in PLATFORMS else "wasm32")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")

"""Exports a model as an object file with a C API, for a machine that has neither Python nor LLVM.

The target `webgpu` is shaders and JavaScript instead. So each kind of target imports its own back end.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from strop.aot.folder import c_compiler, link_shared, staged
from strop.aot.texts import filled, javascript_holes
from strop.builder.cases import NeedsInputs
from strop.errors import InputError, UnsupportedError
from strop.ir.graph import Graph
from strop.session import open_graph
from strop.session.devices import Placement

if TYPE_CHECKING:
    from strop.aot.platforms import Platform
    from strop.backends.cpu.library import Library

__all__ = ["Exported", "export"]

# NAME.h would hide these system headers from the sources beside it; CMake keeps the last few for its own targets.
_TAKEN = """alloca assert ctype endian errno features float inttypes limits locale math pthread sched setjmp signal
    stdarg stdbool stddef stdint stdio stdlib string strings time unistd wchar all clean help install"""


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. `arena_bytes` is for one thread, and None if it depends on the inputs.
    With a training step it is that step's.

    `cpu` is the one asked for or the target's baseline, and `instructions` is what that meant, such as "avx2".
    For webgpu they are "" and "WGSL".
    """

    files: tuple[Path, ...]
    code_bytes: int
    weight_bytes: int
    arena_bytes: int | None
    state_bytes: int
    target: str
    cpu: str
    instructions: str


def export(
    model: str | os.PathLike[str] | bytes | Graph,
    folder: str | os.PathLike[str],
    *,
    target: str = "aarch64-linux",
    name: str = "net",
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    signature: str | None = None,
    cpu: str | None = None,
    shared: bool = False,
    precision: str = "float32",
) -> Exported:
    """Writes NAME.o with the weights inside, NAME.h, CMakeLists.txt and example.c.

    `cpu` picks a level above the target's baseline. `shared` also links a shared library, with the user's C compiler,
    and writes NAME.py to load it. `model`, `shapes` and `signature` are as for a Session.

    For the target "webgpu" it writes NAME.mjs and NAME.webgpu, and `precision` is as for a Session on a GPU.
    """

    def graphs() -> tuple[Graph, None]:
        try:
            return open_graph(model, shapes, signature), None
        except NeedsInputs as error:
            raise UnsupportedError(f"{error}. An exported model's structure must be fixed") from None

    return write_library(graphs, folder, target=target, name=name, cpu=cpu, shared=shared, precision=precision)


def write_library(
    graphs: Callable[[], tuple[Graph, Graph | None]],
    folder: str | os.PathLike[str],
    *,
    target: str,
    name: str,
    cpu: str | None,
    shared: bool,
    precision: str = "float32",
) -> Exported:
    """`graphs` gives the model and its training step, if it has one. It is called once the options are checked."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"the name must be a letter and then up to 63 letters, digits or underscores, got {name!r}")
    if name.lower() in _TAKEN.split() or (shared and name in {"numpy", *sys.stdlib_module_names}):
        raise InputError(f"the name {name!r} is that of a standard header, module or build target: choose another")
    if target == "webgpu":
        if cpu is not None or shared:
            raise InputError("webgpu has no CPU to choose, and no shared libraries")
        return _write_for_webgpu(graphs, Path(folder), name, Placement.of("gpu", precision).halves)
    if precision != "float32":
        raise InputError(f"precision {precision!r} is not for the target {target}. Only webgpu has float16")
    from strop.aot.platforms import platform_named
    from strop.backends.cpu.library import compile_library

    platform = platform_named(target)
    chosen = platform.target(cpu)
    compiler = c_compiler(platform) if shared else None
    graph, step = graphs()
    library = compile_library(graph, chosen, platform.target(), name, step)

    with staged(Path(folder)) as scratch:
        (scratch / f"{name}.o").write_bytes(library.object_code)
        for template, holes in _texts(library, platform, chosen.name, name, shared).items():
            path = scratch / template.replace("net", name)
            path.write_text(filled(template, name, holes), encoding="utf-8", newline="\n")
        if platform.name == "wasm32":  # the object is a module too, once the loader gives it a memory and a stack
            (scratch / f"{name}.wasm").write_bytes(library.object_code)
        if compiler:
            link_shared(compiler, platform, name, scratch)
        written = tuple(Path(folder, path.name) for path in sorted(scratch.iterdir()))
    return Exported(
        files=written,
        code_bytes=library.loaded_bytes - library.weight_bytes,
        weight_bytes=library.weight_bytes,
        arena_bytes=(library.step or library.model).arena_bytes,
        state_bytes=library.state_bytes,
        target=platform.name,
        cpu=cpu or platform.baseline,
        instructions=chosen.name,
    )


def _write_for_webgpu(
    graphs: Callable[[], tuple[Graph, Graph | None]], folder: Path, name: str, halves: bool
) -> Exported:
    from strop.aot import webgpu

    graph, step = graphs()
    if step:
        raise UnsupportedError("a training step cannot be exported for webgpu")
    encoded = webgpu.compiled(graph, halves=halves)
    with staged(folder) as scratch:
        webgpu.write(encoded, scratch, name)
        written = tuple(folder / path.name for path in sorted(scratch.iterdir()))
    sizes = encoded.code_bytes, encoded.weight_bytes, encoded.arena_bytes, encoded.state_bytes
    return Exported(written, *sizes, target="webgpu", cpu="", instructions="WGSL")


def _texts(
    library: Library, platform: Platform, instructions: str, name: str, shared: bool
) -> dict[str, Mapping[str, object]]:
    """The templates to fill, each with its fillings."""
    from strop.aot import sources

    holes = {**sources.c_holes(library, name), "TARGET": f"{platform.name} ({instructions})"}
    texts: dict[str, Mapping[str, object]] = dict.fromkeys(["net.h", "example.c", "CMakeLists.txt"], holes)
    if library.threaded:
        texts["net_threads.c"] = holes
    if library.step:
        texts["net_train.h"] = {**holes, **sources.call_holes(library.step, f"{name}_train")}
    if shared:
        texts["net.py"] = {**holes, "MODEL": sources.description(library, library=platform.library.format(name))}
    if platform.name == "wasm32":
        model = sources.description(library, loaded_bytes=library.loaded_bytes, functions=library.function_count)
        texts["net.mjs"] = holes | javascript_holes(model)
    return texts

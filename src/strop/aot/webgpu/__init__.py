"""The target `webgpu`: a GPU's program as one file, and a JavaScript module that runs it. It needs no GPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from strop.aot import texts
from strop.aot.webgpu.encoding import Encoded
from strop.backends.gpu.compiler import Generator, linked
from strop.errors import UnsupportedError
from strop.ir.graph import Graph
from strop.ir.types import category
from strop.runtime.gpu.limits import Limits
from strop.runtime.gpu.program import GpuProgram
from strop.runtime.weights import WeightStore

_MOST_BYTES = 2**31 - 2**26  # the file is read into one ArrayBuffer
_MOST_NAMED = 20  # nodes in an error


def compiled(graph: Graph, *, halves: bool) -> Encoded:
    """Within the limits that every browser promises, and with each kernel's default tuning."""
    generated = Generator(Limits(), halves=halves).generate(graph)

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError(_refusal(generated.on_cpu))

    if generated.devices != ("gpu",):
        refuse()
    program = linked(generated, "webgpu", WeightStore(), refuse)
    _require_real_numbers(program)
    encoded = Encoded(program)
    if encoded.weight_bytes > _MOST_BYTES:
        raise UnsupportedError(f"the weights take {encoded.weight_bytes:,} bytes, and a browser reads {_MOST_BYTES:,}")
    return encoded


def _refusal(on_cpu: Mapping[str, str]) -> str:
    """It leaves out the nodes that would only follow others to the CPU, as their reasons say."""
    causes = {source: reason for source, reason in on_cpu.items() if "the CPU" not in reason} or on_cpu
    lines = [f"{source}: {reason}" for source, reason in causes.items()]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more"]
    return "\n  ".join(["a model for webgpu must run wholly on the GPU, and these nodes cannot:", *lines])


def _require_real_numbers(program: GpuProgram) -> None:
    for x in (*program.inputs, *program.outputs):
        if category(x.type.dtype) in ("object", "complex"):
            raise UnsupportedError(f"an exported model takes and gives only real numbers, and {x.name!r} is {x.type}")


def write(encoded: Encoded, folder: Path, name: str) -> None:
    with (folder / f"{name}.webgpu").open("wb") as file:
        file.writelines(encoded.pieces)
    holes = texts.javascript_holes(texts.json_literal(encoded.interface))
    (folder / f"{name}.mjs").write_text(texts.filled("webgpu.mjs", name, holes), encoding="utf-8", newline="\n")

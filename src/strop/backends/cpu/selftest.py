"""Checks a target's own instructions against their portable implementations, on the CPU that is about to use them."""

import ctypes
import functools

import numpy as np

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.target import PAIRS, UNSIGNED_QUADS, Target
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.targets import runs_here
from strop.errors import UnsupportedError
from strop.ir.types import F32, I8, I32
from strop.runtime.memory import address_of
from strop.runtime.system import Executable


def _results(f: Function, target: Target, kind: type[Target]) -> dict[str, Vec]:
    """Each operation as `kind` does it, on operands from the first parameter."""
    data, lanes = Pointer(f.parameters[0], I32), target.lanes(I32)
    a, b, c = (data[i * lanes + f.lane(lanes)] for i in range(3))
    x, y = ((v >> 20).to(F32) * 0.5 for v in (a, b))  # with many ties
    results = {
        "rounding": kind.nearest_integer(target, x),
        "maximum": kind.extreme(target, "max", x, y, False).bitcast(I32),
    }
    for dot in {PAIRS, target.dot}:
        results[f"{dot.depth}-term dot product"] = kind.add_dot(
            target, dot, c, a.bitcast(dot.left), b.bitcast(dot.right)
        )
    if target.has_saturating_quads:
        results["bounded dot product"] = kind.add_dot(
            target, UNSIGNED_QUADS, c, a.bitcast(UNSIGNED_QUADS.left), b.bitcast(I8) >> 1
        )
    return results


@functools.cache
def check_instructions(target: Target) -> None:
    """A target that this CPU cannot run is being compiled for another, and goes unchecked."""
    if type(target) is Target or not runs_here(target.machine):
        return
    f, lanes = Function(target, [ADDRESS, ADDRESS]), target.lanes(I32)
    own, portable = _results(f, target, type(target)), _results(f, target, Target)
    for i, name in enumerate(own):
        Pointer(f.parameters[1], I32)[i * lanes + f.lane(lanes)] = own[name] ^ portable[name]
    module = Module(target)
    module.add(f, "compare", exported=True)
    code = Executable(link(module.object_code())[0])
    compare = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(code.address)
    # Bytes that run through every value, and then the extremes alone.
    mixed = (np.arange(64 * 12 * lanes) * 167 + np.arange(64 * 12 * lanes) // 251).astype(np.uint8).reshape(64, -1)
    extremes = np.array([0x00, 0x7F, 0x80, 0xFF], np.uint8)[mixed >> 6]
    for operands in (*mixed, *extremes):
        differences = np.zeros((len(own), lanes), I32)
        compare(address_of(operands), address_of(differences))
        for name, row in zip(own, differences, strict=True):
            if row.any():
                problem = f"on this CPU, the {name} of the target {target.name!r} gives wrong results"
                raise UnsupportedError(f"{problem}: name another in STROP_TARGET")

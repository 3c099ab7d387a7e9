"""The text files of an export, filled in from `templates/`. A model's words reach them only as string literals."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from strop.aot.texts import json_literal, stored_type, tensor_description
from strop.backends.cpu.library import Interface, Library
from strop.backends.cpu.library.interface import POOL_ALIGNMENT, Code
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import DType, show_shape
from strop.runtime.pool import LINE, SPIN_SECONDS, PoolWord, WorkerWord
from strop.runtime.program import SEED_MASK


def c_string(text: str) -> str:
    """ASCII that is also safe in a comment."""
    unsafe = rb'[^ -~]|["\\]|(?<=\?)\?|(?<=\*)/|/(?=\*)'
    escaped = re.sub(unsafe, lambda match: b"\\%03o" % match[0][0], text.encode(errors="backslashreplace"))
    return f'"{escaped.decode()}"'


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items)) or 0}}}"


def _c_type(dtype: DType) -> str:
    stored = stored_type(dtype)
    return {"float32": "float", "float64": "double"}.get(stored.name, f"{stored.name}_t")


def _tensors(program: Interface) -> Iterator[tuple[str, int, str, Value, bool]]:
    """The kind, number, name and value of each, and whether its size depends on data."""
    graph = program.graph
    yield from (("input", i, value.name, value, False) for i, value in enumerate(graph.parameters))
    for i, (name, value, late) in enumerate(zip(graph.result_names, graph.results, program.late, strict=True)):
        yield "output", i, name, value, late


def _tensor_facts(label: str, value: Value) -> dict[str, object]:
    facts = {"NAME": c_string(label), "TYPE": c_string(value.dtype.name), "RANK": value.rank}
    facts["SHAPE"] = _braced(dim if isinstance(dim, int) else -1 for dim in value.shape)
    if isinstance(value.size, int):
        facts |= {"ELEMENTS": value.size, "BYTES": value.size * value.dtype.itemsize}
    if q := value.type.quantization:
        scales, zeros = [f"{scale:.8e}f" for scale in q.scale.flat], q.zero_point.ravel().tolist()
        if q.axis is None:
            facts |= {"SCALE": scales[0], "ZERO_POINT": f"({zeros[0]})"}
        else:
            facts |= {"SCALES": _braced(scales), "ZERO_POINTS": _braced(zeros), "AXIS": q.axis, "BLOCK": q.block or 0}
    return facts


def _definitions(program: Interface, name: str) -> str:
    prefix, lines = name.upper(), []
    if (arena := program.arena_bytes) is not None:
        lines.append(f"#define {prefix}_ARENA_BYTES {arena}")
    lines += [f"#define {prefix}_SIZE_{i}_NAME {c_string(size.name)}" for i, size in enumerate(program.sizes)]
    for kind, i, label, value, late in _tensors(program):
        facts = _tensor_facts(label, value) | ({"IN_ARENA": int(late)} if kind == "output" else {})
        lines += ["", f"/* {c_string(f'{label}: {value.dtype.name}{show_shape(value.shape)}')} */"]
        lines.append(f"typedef {_c_type(value.dtype)} {name}_{kind}_{i}_t;")
        lines += [f"#define {prefix}_{kind.upper()}_{i}_{key} {fact}" for key, fact in facts.items()]
    return "\n".join(lines)


def _size_number(program: Interface, dim: Dim) -> int | None:
    symbol = dims.as_symbol(dim)
    return program.sizes.index(symbol) if symbol in program.sizes else None


def _example_tables(program: Interface) -> dict[str, str]:
    """Each array ends with a blank entry, since C has no empty ones."""
    rows: dict[str, list[str]] = {"input": [], "output": []}
    for kind, _, label, value, late in _tensors(program):
        varying = [_size_number(program, dim) for dim in value.shape if not isinstance(dim, int)]
        unit = dims.product(dim for dim in value.shape if isinstance(dim, int)) * value.dtype.itemsize
        facts = (unit, _braced([*varying, -1])) if kind == "input" else (value.rank, int(late))
        rows[kind].append(_braced([c_string(label), *facts]))
    return {
        "INPUT_ROWS": "".join(f"    {row},\n" for row in rows["input"]),
        "OUTPUT_ROWS": "".join(f"    {row},\n" for row in rows["output"]),
        "SIZE_NAMES": _braced([*(c_string(size.name) for size in program.sizes), "NULL"]),
        "MOST_INPUT_AXES": str(max([0, *(value.rank for value in program.graph.parameters)])),
    }


def call_holes(program: Interface, name: str) -> dict[str, object]:
    """Those of one program's call, whose C names start with `name`."""
    graph = program.graph
    counts = {"INPUTS": len(graph.parameters), "OUTPUTS": len(graph.results), "SIZES": len(program.sizes)}
    return {
        **counts,
        **{f"ROOM_FOR_{key}": max(count, 1) for key, count in counts.items()},
        "MAX_RANK": program.max_rank,
        "ARENA_GROWS": int(program.arena_depends_on_data),
        "DEFINITIONS": _definitions(program, name),
    }


def c_holes(library: Library, name: str) -> dict[str, object]:
    return {
        **call_holes(library.model, name),
        **{code.name: code.value for code in Code},
        **{f"POOL_{word.name}": word.value for word in PoolWord},
        **_example_tables(library.model),
        "STATE_BYTES": library.state_bytes,
        "HAS_THREADS": int(library.threaded),
        "POOL_ALIGNMENT": POOL_ALIGNMENT,
        "SEED_MASK": SEED_MASK,
        "POOL_LINE": LINE,
        "WORKER_LOCK": WorkerWord.LOCK.value,
        "SPIN_MICROSECONDS": round(SPIN_SECONDS * 1e6),
    }


def description(library: Library, /, **extras: object) -> str:
    """For the Python and JavaScript loaders."""
    tensors: dict[str, list[Any]] = {"input": [], "output": []}
    for kind, _, label, value, late in _tensors(library.model):
        tensors[kind].append(tensor_description(label, value.type, library.model.sizes) | {"in_arena": late})
    facts = {"inputs": tensors["input"], "outputs": tensors["output"], "max_rank": library.model.max_rank}
    facts |= {
        "fields": library.model.call_fields,
        "call_bytes": library.model.call_bytes,
        "state_bytes": library.state_bytes,
        **extras,
    }
    return json_literal(facts)

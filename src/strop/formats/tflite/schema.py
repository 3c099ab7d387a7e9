"""Samsung's generated Circle schema, which serves TFLite too, and the table of their differences.

Importing `circle_schema` loads all of its 200 modules. A model needs about 20, so each is loaded alone.
"""

import builtins
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flatbuffers.number_types import SOffsetTFlags, VOffsetTFlags

_PACKAGE = "circle_schema.v0_10.circle"
_MOST_SLOTS = 64  # that are looked at: a damaged table may claim 32,000, for each of a million operators


@dataclass(frozen=True)
class Dialect:
    """What one format numbers in its own way. Mappings add to the generated schema."""

    signed_codes: bool  # Circle's own operators and types are negative
    tensor_types: Mapping[int, str]
    quantization_details: Mapping[int, str]
    tensor_slot_10: str
    subgraph_slot_5: str


TFLITE = Dialect(
    signed_codes=False,
    tensor_types={19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"},
    quantization_details={1: "CustomQuantization", 2: "BlockwiseQuantization", 3: "MultiAxisQuantization"},
    tensor_slot_10="ExternalBuffer",
    subgraph_slot_5="DebugMetadataIndex",
)
CIRCLE = Dialect(
    signed_codes=True,
    tensor_types={},
    quantization_details={1: "CustomQuantization", 2: "MXQuantization", 3: "BlockwiseQuantization"},
    tensor_slot_10="CompressionType",
    subgraph_slot_5="DataFormat",
)
DIALECTS = {b"TFL3": TFLITE, b"CIR0": CIRCLE}


def _import(name: str, globals_: Any = None, locals_: Any = None, names: Sequence[str] = (), level: int = 0) -> Any:
    """Stands in for `import` inside the generated modules. Only their nested object API uses the plain form."""
    if not name.startswith(_PACKAGE):
        return builtins.__import__(name, globals_, locals_, names, level)
    return _module(name.rpartition(".")[2]) if names else None


@functools.cache
def _module(name: str) -> Any:
    package = importlib.util.find_spec("circle_schema")
    assert package and package.origin, "circle-schema is not installed"
    path = Path(package.origin).parent.joinpath(*_PACKAGE.split(".")[1:], f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"{_PACKAGE}.{name}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(module)
    return module


def generated(name: str) -> Any:
    """The class that reads a table, or that lists an enumeration."""
    return getattr(_module(name), name)


@functools.cache
def names(enumeration: str) -> dict[int, str]:
    return {number: name for name, number in vars(generated(enumeration)).items() if not name.startswith("_")}


def union_fields(union: str, tag: int, table: Any) -> dict[str, Any]:
    """The fields of a union's member, which holds no other table."""
    if not tag or table is None or tag not in names(union):
        return {}
    name = names(union)[tag]
    return dict(vars(getattr(_module(name), f"{name}T").InitFromBuf(table.Bytes, table.Pos)))


@functools.cache
def _slot_count(name: str) -> int:
    """The generated code states it only when it starts to write such a table."""
    counts: list[int] = []
    getattr(_module(name), f"{name}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def unknown_fields(union: str, tag: int, table: Any) -> list[str]:
    """The fields that a later schema has added to a union's member, as far as this one sets them."""
    if not tag or table is None:
        return []
    name = names(union).get(tag)
    vtable = table.Pos - table.Get(SOffsetTFlags, table.Pos)
    slots = range(_slot_count(name) if name else 0, min(table.Get(VOffsetTFlags, vtable) // 2 - 2, _MOST_SLOTS))
    return [f"field {slot} of {name or f'{union} {tag}'}" for slot in slots if table.Offset(4 + 2 * slot)]

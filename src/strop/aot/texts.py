"""What the text files of every target share: how a template is filled, and how a loader is told of a tensor."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from strop.ir import dims
from strop.ir.dims import Symbol
from strop.ir.types import DType, TensorType

MARK = "Written by strop export"


def filled(template: str, name: str, holes: Mapping[str, object]) -> str:
    """Fills each @HOLE@, and renames `net`, in one pass: so nothing in a filling is read again."""
    words = {"net": name, "NET": name.upper(), **{f"@{key}@": value for key, value in {**holes, "MARK": MARK}.items()}}
    text = (files("strop.aot") / "templates" / f"{template}.in").read_text(encoding="utf-8")
    return re.sub(r"@[A-Z_]+@|\b(?:net|NET)(?=\b|_)", lambda match: str(words[match[0]]), text)


def stored_type(dtype: DType) -> DType:
    """A type that C, JavaScript and plain NumPy all have. Narrow floats are their bits."""
    native = dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize >= 4)
    return dtype if native else np.dtype(f"u{dtype.itemsize}")


def tensor_description(name: str, type_: TensorType, sizes: Sequence[Symbol]) -> dict[str, Any]:
    """Its `sizes` say, for each axis, which of the model's sizes that is, or None."""
    spec: dict[str, Any] = {"name": name, "dtype": type_.dtype.name, "quantization": None}
    spec["shape"] = [dim if isinstance(dim, int) else str(dim) for dim in type_.shape]
    if q := type_.quantization:
        spec["quantization"] = {"scale": q.scale.tolist(), "zero_point": q.zero_point.tolist()}
        spec["quantization"] |= {"axis": q.axis, "block": q.block}
    numbers = [sizes.index(x) if x in sizes else None for x in map(dims.as_symbol, type_.shape)]
    return {"spec": spec, "stored": stored_type(type_.dtype).name, "sizes": numbers}


def json_literal(facts: object) -> str:
    """JSON, in a string literal that Python and JavaScript read alike."""
    return json.dumps(json.dumps(facts))


def javascript_holes(model: str) -> dict[str, object]:
    """Those that the loaders for WebAssembly and WebGPU both have. `model` is a `json_literal`."""
    return {"COMMON": filled("common.mjs", "", {"MODEL": model}).rstrip()}

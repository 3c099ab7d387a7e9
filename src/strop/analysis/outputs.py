"""What a person wants to know of an output: its best classes, or its range."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.inputs.labels import Labels
from strop.ir.spec import Spec
from strop.ir.types import F64, Array, category, is_float, show_shape

_FEW = 8  # elements, which are shown whole


def summarize(
    specs: Sequence[Spec], results: Mapping[str, Array], labels: Labels | None, top: int
) -> list[dict[str, Any]]:
    """Each output as JSON's types, dequantized. With no labels, only a lone vector is taken for class scores."""
    summaries = []
    for spec in specs:
        array = np.asarray(results[spec.name])
        summary: dict[str, Any] = {"name": spec.name, "dtype": array.dtype.name, "shape": list(array.shape)}
        summaries.append(summary)
        if category(array.dtype) in ("object", "complex"):
            summary["values" if array.size <= _FEW else "first"] = [str(item) for item in array.flat[:_FEW]]
            continue
        real = (spec.dequantize(array) if spec.quantization else array).astype(F64)
        scores = is_float(array.dtype) or spec.quantization
        if real.size <= _FEW:
            summary["values"] = (real if scores else array).ravel().tolist()
        else:
            with np.errstate(all="ignore"):
                summary |= {"min": float(real.min()), "max": float(real.max()), "mean": float(real.mean())}
        if scores and (rows := _score_rows(real)) is not None:
            names = labels.for_classes(rows.shape[1]) if labels else None
            if names is not None or (labels is None and len(specs) == len(rows) == 1):
                summary["top"] = [_best(row, names or {}, top) for row in rows]
    if labels and not any("top" in summary for summary in summaries):
        shapes = ", ".join(f"{summary['name']!r} is {show_shape(summary['shape'])}" for summary in summaries)
        raise InputError(f"{labels.path}: it has {labels.count} labels, and no output has a score for each: {shapes}")
    return summaries


def by_window(spec: Spec, stack: Array, seconds: float) -> dict[str, Any]:
    """The values for each window of sound, with the time at which its new samples start, if they are few."""
    if stack[0].size > _FEW or category(stack.dtype) in ("object", "complex"):
        return {}
    rows = (spec.dequantize(stack) if spec.quantization else stack).astype(F64).reshape(len(stack), stack[0].size)
    return {"windows": [{"start": n * seconds, "values": row} for n, row in enumerate(rows.tolist())]}


def _score_rows(array: Array) -> Array | None:
    """[batch, classes], if no other axis is longer than 1."""
    classes = array.shape[1:] if array.ndim > 1 and max(array.shape[1:]) > 1 else array.shape
    return array.reshape(-1, max(classes)) if array.size and sum(size > 1 for size in classes) == 1 else None


def _best(scores: Array, names: Mapping[int, str], count: int) -> list[dict[str, Any]]:
    order = np.argsort(-scores, kind="stable")[:count].tolist()
    return [{"index": index, "label": names.get(index), "score": float(scores[index])} for index in order]

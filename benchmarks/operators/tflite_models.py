"""Writes the TFLite model of a case, with the tests' own writer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.operators.case import Case, label_of
from benchmarks.operators.operands import Operand
from tests.formats.tflite import models

_JUDGING = ("tolerance", "steps", "random")


def several(names: str, write: Callable[..., Any], *operands: Any, label: str = "", **judging: Any) -> Case:
    """`write` gives the model's results or its graph, from a tensor for each Operand."""

    def build() -> tuple[bytes, list[np.ndarray]]:
        rng = np.random.default_rng(0)
        graph = models.graph_of(write(*(_tensor(x, rng) if isinstance(x, Operand) else x for x in operands)))
        return models.written(graph), [x.array for x in graph.inputs]

    return Case("TFLite", tuple(names.split()), label or label_of(operands, {}), build, **judging)


def _tensor(x: Operand, rng: np.random.Generator) -> models.Tensor:
    return (models.const if x.constant else models.fed)(x.array(rng), q=x.quantization)


def builtin(name: str, /, *operands: Any, out: Any = None, **options: Any) -> Case:
    """`out` is as for the writer's `op`. The other operands are constants."""
    judging = {key: options.pop(key) for key in _JUDGING if key in options}

    def write(*inputs: Any) -> Any:
        return models.op(name, *inputs, out=out, **options)

    return several(name, write, *operands, label=label_of(operands, options), **judging)

"""What the readers of OpenVINO, Caffe and Tengine do alike."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache

from strop.builder import GraphBuilder
from strop.errors import InputError, ModelError
from strop.ir.graph import Value

_signature = cache(inspect.signature)


def lowered(
    lower: Callable[..., Value | Sequence[Value]], b: GraphBuilder, node: object, inputs: Sequence[Value]
) -> list[Value]:
    """Calls `lower(b, node, *inputs)`, whose parameters say how many inputs it takes."""
    try:
        _signature(lower).bind(b, node, *inputs)
    except TypeError:
        raise ModelError(f"it cannot take {len(inputs)} inputs") from None
    results = lower(b, node, *inputs)
    return [results] if isinstance(results, Value) else list(results)


def refuse_signature(signature: str | None, format_: str) -> None:
    if signature is not None:
        raise InputError(f"there is no signature {signature!r}: {format_} models have none")

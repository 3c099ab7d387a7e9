"""What GGUF and safetensors files have in common: a table of tensors, and then their bytes."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from strop.errors import ModelError
from strop.files import limits


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str  # as both formats spell it: "F32", "BF16", "Q4_0" and so on
    shape: tuple[int, ...]  # the outermost axis first
    start: int  # in its file
    stop: int | None = None  # where the table gives it


def require_apart(spans: Iterable[tuple[int, int, str]]) -> None:
    """Takes each tensor's start, stop and name. If they could share bytes, a small file could hold a huge model."""
    for (_, stop, name), (start, _, other) in itertools.pairwise(sorted(spans)):
        if start < stop:
            raise ModelError(f"the tensors {name!r} and {other!r} overlap")


def json_object(data: memoryview, what: str) -> dict[str, Any]:
    limits.HEADER.check(len(data), f"the size of {what}")
    try:
        value = json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{what} is not a JSON object")
    return value

"""Reads ONNX."""

from strop.formats.onnx.read.functions import standard_operators
from strop.formats.onnx.read.reader import read
from strop.formats.onnx.read.registry import OPERATORS

__all__ = ["read", "refused", "supported"]


def supported() -> dict[str, str]:
    """Each operator that can be read, and when it calls back into Python: "" if it never does."""
    expanded = {name: "" for name, defined in standard_operators().items() if defined}
    return dict(sorted((expanded | {name: operator.python for name, operator in OPERATORS.items()}).items()))


def refused() -> list[str]:
    """The standard operators that cannot."""
    return sorted(standard_operators().keys() - supported().keys())

"""Reads Tengine's tmfile."""

from strop.formats.tengine.read import operators
from strop.formats.tengine.read.reader import read
from strop.formats.tengine.read.registry import NAMES, OPERATORS

__all__ = ["NAMES", "OPERATORS", "operators", "read"]

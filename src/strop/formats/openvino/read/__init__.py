"""Reads OpenVINO IR."""

from strop.formats.openvino.read import legacy, operators
from strop.formats.openvino.read.reader import read
from strop.formats.openvino.read.registry import LEGACY, OPERATORS

__all__ = ["LEGACY", "OPERATORS", "legacy", "operators", "read"]

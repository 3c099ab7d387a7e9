"""Reads TFLite and Circle."""

from strop.formats.tflite.read import operators
from strop.formats.tflite.read.reader import read
from strop.formats.tflite.read.registry import BUILTINS, CUSTOM, REFUSED

__all__ = ["BUILTINS", "CUSTOM", "REFUSED", "operators", "read"]

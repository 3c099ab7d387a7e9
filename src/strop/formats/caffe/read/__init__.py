"""Reads Caffe networks."""

from strop.formats.caffe.read import operators
from strop.formats.caffe.read.reader import read
from strop.formats.caffe.read.registry import OPERATORS

__all__ = ["OPERATORS", "operators", "read"]

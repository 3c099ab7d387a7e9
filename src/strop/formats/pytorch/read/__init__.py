"""Reads PyTorch's programs. `archive.py` takes one from a .pt2 file, and `live.py` from PyTorch's own objects."""

from strop.builder import GraphBuilder
from strop.files.model_file import ModelFile
from strop.formats.pytorch.read import archive, operators
from strop.formats.pytorch.read.reader import read_program
from strop.formats.pytorch.read.registry import OPERATORS

__all__ = ["OPERATORS", "operators", "read", "read_program"]


def read(file: ModelFile, b: GraphBuilder, signature: str | None = None) -> None:
    read_program(archive.program_in(file.data, b, signature), b)

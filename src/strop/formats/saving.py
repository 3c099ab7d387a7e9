"""Saves a graph as ONNX, TFLite or Circle: passes bring it into the format's operators, and a writer writes those."""

import os
from pathlib import Path

from strop.errors import InputError, StropError
from strop.files.writing import replacing_several
from strop.ir.graph import Graph

_SUFFIXES = (".onnx", ".tflite", ".circle")


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the format that the path's extension names: .onnx, .tflite or .circle.

    What the format cannot hold is named in one UnsupportedError. After any error, an older file is as it was.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"save takes a Graph, as strop.load gives, got {type(graph).__name__}")
    path = Path(path)
    check_destination(path)
    with replacing_several(path) as create:
        try:
            if (suffix := path.suffix.lower()) == ".onnx":
                from strop.formats.onnx import write as onnx

                onnx.write(graph, path.name, create)
            else:
                from strop.formats.tflite import write as tflite

                tflite.write(graph, create(path.name), circle=suffix == ".circle")
        except StropError as error:
            error.args = (f"{path.name}: {error}",)
            raise


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"cannot write {path}: its name must end in .onnx, .tflite or .circle")
    if os.path.isdir(path):  # noqa: PTH112, since Path's raises where this says no
        raise InputError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")

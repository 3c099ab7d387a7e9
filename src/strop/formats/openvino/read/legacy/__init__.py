"""The layers of IR 7 and older. Most become an operator of IR 10, with its inputs made from attributes and blobs."""

from strop.formats.openvino.read.legacy import arithmetic, layers, shaping

__all__ = ["arithmetic", "layers", "shaping"]

"""Importing these fills the registry."""

from strop.formats.tengine.read.operators import elementwise, layers, shaping, spatial, ssd

__all__ = ["elementwise", "layers", "shaping", "spatial", "ssd"]

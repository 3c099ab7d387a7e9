"""Importing these fills the registry."""

from strop.formats.caffe.read.operators import elementwise, normalization, recurrent, shaping, spatial, ssd

__all__ = ["elementwise", "normalization", "recurrent", "shaping", "spatial", "ssd"]

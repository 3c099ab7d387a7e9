"""Takes the padding out of a convolution, for the kernels that cannot skip it."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.ir.graph import Value
from strop.ops.spatial import Conv


def padded_apart(b: GraphBuilder, op: Conv, x: Value, fill: Value | int) -> tuple[Conv, Value]:
    """The convolution without its padding, and the image with it."""
    before, after = (0, *(w.before for w in op.windows), 0), (0, *(w.after for w in op.windows), 0)
    bare = replace(op, windows=tuple(replace(w, before=0, after=0) for w in op.windows))
    return bare, b.pad(x, before, after, fill=fill)

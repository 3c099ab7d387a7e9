"""What a run reports when a kernel's check fails."""

from strop.ir.graph import Node
from strop.ops.base import literal
from strop.ops.indexing import BAD_INDEX, origin_of_indices
from strop.runtime.program import Failure


def failure_of(node: Node, message: str) -> Failure:
    """That of a bad index also names the inputs that the indices come from."""
    origin = literal(origin_of_indices(node)) if message == BAD_INDEX else ""
    return Failure(node.source, message + origin)

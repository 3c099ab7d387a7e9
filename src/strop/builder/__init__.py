"""The graph builder. Users, readers and rewrites all build through it, so every graph is checked the same way."""

from strop.builder.core import GraphBuilder

__all__ = ["GraphBuilder"]

"""The graph builder. Users, readers and rewrites all build through it, so every graph is checked the same way."""

from strop.builder.layers import Layers


class GraphBuilder(Layers):
    """With every method. Users get the narrower class in `public`."""

"""Small graphs and their inputs."""

import numpy as np

from strop.builder import GraphBuilder

_random = np.random.default_rng(0)


def floats(*shape, low=-2, high=2):
    return _random.uniform(low, high, shape).astype("float32")


def integers(*shape, low=-9, high=9, dtype="int64"):
    return _random.integers(low, high, shape, endpoint=True).astype(dtype)


def built(function, arrays, varying=()):
    """The graph of a function of inputs like `arrays`. The first one's `varying` axes are symbolic."""
    b = GraphBuilder(keeps_composites=True)
    shapes = [[f"d{a}" if a in varying and not i else n for a, n in enumerate(x.shape)] for i, x in enumerate(arrays)]
    results = function(b, *(b.input(f"x{i}", shapes[i], x.dtype) for i, x in enumerate(arrays)))
    for i, y in enumerate(results if isinstance(results, list | tuple) else [results]):
        b.output(f"y{i}", y)
    return b.graph()

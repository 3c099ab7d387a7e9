"""Seeded random graphs, saved and run."""

import numpy as np
import pytest

import strop
from strop.ir.types import integer_range
from tests.campaigns import seeds
from tests.formats.saving.runtimes import check
from tests.passes.random_graphs import FloatMaker, QuantizedMaker

pytestmark = pytest.mark.parametrize("suffix", ["onnx", "tflite"])


def arrays_for(maker, graph):
    def array(x):
        shape = [maker.size(dim) for dim in x.shape]
        if x.quantization:
            return maker.numbers.integers(*integer_range(x.dtype), shape, endpoint=True).astype(x.dtype)
        return maker.noise(*shape)

    return list(map(array, graph.parameters))


@seeds(10, 200, batch=10)
def test_float_graphs(batch, suffix, tmp_path):
    saved = 0
    for seed in batch:
        print(f"seed {seed}")
        maker = FloatMaker(seed)
        graph = maker.graph(12)
        types = {value.dtype for node in graph.walk() for value in node.outputs}
        tolerance = 4e-3 if np.dtype("f2") in types else 2e-4
        try:
            check(graph, arrays_for(maker, graph), tmp_path / f"{seed}.{suffix}", tolerance)
            saved += 1
        except strop.UnsupportedError as error:
            assert "runs in Python" in str(error) or (suffix == "tflite" and "with float64" in str(error))
    assert saved, "every graph was refused"


@seeds(8, 200)
def test_quantized_graphs(seed, suffix, tmp_path):
    """Runtimes round in their own ways, and a step in one layer can be several in the next, so graphs are short."""
    maker = QuantizedMaker(seed)
    graph = maker.graph(2)
    check(graph, arrays_for(maker, graph), tmp_path / f"model.{suffix}", steps=3 if maker.dtype.itemsize == 1 else 40)

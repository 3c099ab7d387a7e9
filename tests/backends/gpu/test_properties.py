"""The kernels' property tests and the random graphs, on the GPU. A campaign gives each many seeds."""

import pytest

from tests.backends.cpu import test_attention, test_chains, test_control, test_graphs, test_state
from tests.backends.cpu.kernels import (
    quantized,
    test_decoding,
    test_loops,
    test_matmul,
    test_quantized,
    test_reductions,
    test_selection,
    test_windows,
)
from tests.campaigns import seeds

MODULES = (test_loops, test_matmul, test_quantized, test_reductions, test_selection, test_windows, test_decoding)
MODULES += (test_attention, test_chains, test_graphs, test_control, test_state)
ABOUT_THE_CPU = {"test_inverted_residuals"}


def takes_only_a_seed(function):
    code = getattr(function, "__code__", None)
    return code and code.co_varnames[: code.co_argcount] == ("seed",)


PROPERTIES = {
    name.removeprefix("test_"): function
    for module in MODULES
    for name, function in vars(module).items()
    if name.startswith("test_") and takes_only_a_seed(function) and name not in ABOUT_THE_CPU
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROPERTIES)
@seeds(1, 12)
def test_property(name, seed, on_gpu):
    PROPERTIES[name](seed)
    assert on_gpu


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@seeds(1, 8)
def test_pad(mode, seed, on_gpu):
    test_loops.test_pad(seed, mode)


@pytest.mark.slow
@pytest.mark.parametrize("layer", quantized.LAYERS)
@seeds(1, 12)
def test_quantized_layers_give_the_same_bits(layer, seed, on_gpu):
    test_quantized.test_the_same_bits(seed, layer)
    assert [session.devices for session in on_gpu] == [("gpu",)]

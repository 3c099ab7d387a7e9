"""The kernels' property tests and the random graphs, on the GPU. A campaign gives each many seeds."""

import ml_dtypes
import pytest

from strop.backends.gpu.tuning import Tuner
from strop.ops.blocks import BLOCK_FORMATS
from strop.ops.spatial import Window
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
from tests.backends.cpu.kernels.cases import CHANNELS, Case, kernels_of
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        (test_attention.test_a_score_that_is_not_finite_spoils_only_its_own_row, [False]),
        (test_attention.test_a_score_that_is_not_finite_spoils_only_its_own_row, [True]),
        (test_attention.test_an_empty_batch_or_no_heads, [1]),
        (test_graphs.test_a_thousand_operators_in_a_row, []),
        (test_graphs.test_hundreds_of_inputs_and_outputs, []),
        (test_graphs.test_high_rank, []),
        (test_graphs.test_very_large_windows_and_steps, [Window(2, 17, 19, 25, 25)]),
        (test_graphs.test_negative_indices_of_a_narrow_type, [ml_dtypes.int4, "native"]),
        (test_matmul.test_empty_matrices, [(3, 0, 5), 1]),
        (test_matmul.test_empty_matrices, [(0, 4, 5), 0]),
        (test_matmul.test_batches_of_unrelated_symbols_broadcast_at_run_time, []),
        (test_quantized.test_the_largest_products_do_not_saturate, [None]),
        (test_windows.test_images_that_are_empty_or_smaller_than_the_window, [1, True]),
        *((test_decoding.test_products_and_rows, [name]) for name in BLOCK_FORMATS),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_example(example, arguments, on_gpu):
    example(*arguments)
    assert {session.devices for session in on_gpu} == {("gpu",)}


@pytest.mark.slow
@seeds(2, 40)
def test_a_depthwise_layer_is_computed_inside_the_next(seed, on_gpu):
    c = Case(seed)
    channels, (windows, lengths) = c.pick(4, 8, 20, 64), c.windows(2, most=5)
    x, filters = c.input([c.batch(), *lengths, channels]), c.noise([*(w.size for w in windows), 1, channels])
    x = c.b.relu(c.b.convolve(x, c.b.constant(filters), windows, groups=channels) + c.noise([channels]))
    y = c.b.convolve(x, c.b.constant(c.noise([1, 1, channels, c.pick(*CHANNELS, 200)])), [Window(1)] * 2)
    kernels = kernels_of(c.check(c.epilogue(y)))
    assert "depthwise" not in kernels


@pytest.mark.slow
@pytest.mark.parametrize("style", range(3))
@seeds(1, 10)
def test_products_that_fill_large_tiles(style, seed, on_gpu, monkeypatch):
    monkeypatch.setattr(Tuner, "choose", lambda _, variant, *others: variant.tunings[style % len(variant.tunings)])
    c = Case(seed + 1000 * style)
    side, inner, outer = c.pick(37, 64, 75), c.pick(5, 32, 44), c.pick(61, 100, 128)
    windows = [Window(3, 1, 1, 1, 1)] * 2
    floats = c.b.convolve(c.input([1, side, side, inner]), c.operand([3, 3, inner, outer]), windows)
    stored, weights = c.input([1, side, side, inner], "uint8"), c.noise([3, 3, inner, outer], "uint8").astype("int32")
    integers = c.b.convolve(c.b.cast(stored, "int32") - 7, c.b.constant(weights - 99), windows)
    c.check(c.epilogue(floats), integers, c.viewed([2, side * 20, inner + 30]) @ c.viewed([2, inner + 30, outer]))

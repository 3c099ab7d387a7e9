"""A random operator with a seed of its own gives the same series of runs in every session, as in its runtime."""

import numpy as np
import pytest

import strop
from tests.formats.onnx.helpers import Fixed, one_node, parsed
from tests.formats.openvino.nets import single
from tests.formats.saving.runtimes import in_peer
from tests.formats.tflite.models import op, written

HALVES = np.full((1, 64), 0.5, "float32")
MODELS = {
    "RandomNormal": lambda seed, _: one_node("RandomNormal", shape=[64], seed=7.0 if seed else None)[0],
    "Bernoulli": lambda seed, _: one_node("Bernoulli", Fixed(HALVES), seed=0.0 if seed else None)[0],
    "Multinomial": lambda seed, _: one_node("Multinomial", Fixed(HALVES), sample_size=64, seed=7.0 if seed else None)[
        0
    ],
    "Dropout": lambda seed, _: one_node("Dropout", Fixed(HALVES), None, Fixed(np.True_), seed=7 if seed else None)[0],
    "RANDOM_UNIFORM": lambda seed, _: written(op("RANDOM_UNIFORM", [64], out="float32", seed2=7 if seed else 0)),
    "RandomUniform-8": lambda seed, folder: single(
        "RandomUniform-8", [64], 0.0, 1.0, output_type="f32", global_seed=7 if seed else 0
    ).save(folder),
}


def series(model, backend, **options):
    session = strop.Session(model, backend=backend, cache=False, **options)
    return [session().tolist(), session().tolist()]


@pytest.mark.parametrize("name", MODELS)
def test_a_nodes_seed(name, backend, tmp_path):
    seeded = MODELS[name](True, tmp_path)
    first, second = series(seeded, backend)
    assert first != second and series(seeded, backend, seed=5) == [first, second]
    unseeded = MODELS[name](False, tmp_path)
    assert series(unseeded, backend) != series(unseeded, backend)


def test_a_seeded_node_in_a_loop_draws_anew_on_each_trip(backend):
    model = parsed("""g () => (float[3, 4] y) {
        n = Constant <value_int = 3> ()
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool more, float[4] r) {
            more = Identity(c)
            r = RandomUniform <shape = [4], seed = 1.0> ()
        }>
    }""")
    runs = series(model, backend)
    assert len(np.unique(runs)) == 24 and runs == series(model, backend)


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_a_saved_model_keeps_the_seed(suffix, tmp_path):
    strop.save(strop.load(MODELS["RandomNormal"](True, tmp_path)), path := tmp_path / f"m.{suffix}")
    np.testing.assert_array_equal(in_peer(path, []), in_peer(path, []))
    assert series(path, "reference") == series(path, "reference")

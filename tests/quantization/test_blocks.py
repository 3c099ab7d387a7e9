"""`weights-int4` in blocks: its sizes, its choice of bits, its compensated rounding, and language models."""

import numpy as np
import onnx
import pytest

import strop
from strop.ops.blocks import ALL_FORMATS
from strop.ops.decoding import BlockMatMul, BlockRows
from strop.quantization import compensating, sensitivity
from tests.backends.cpu.kernels.cases import program_of
from tests.campaigns import seeds
from tests.formats.saving.runtimes import in_litert, in_onnx_runtime, operators
from tests.language.exports import expected_logits, write_export
from tests.language.vocabularies import SIZE
from tests.quantization.nets import built, error, floats, loss, mlp, run, weights


def int4(graph, samples=None, **options):
    return strop.quantize(graph, samples, scheme="weights-int4", **options)


def formats(graph):
    return [ALL_FORMATS[node.op.format] for node in graph.walk() if isinstance(node.op, BlockMatMul | BlockRows)]


def correlated(rows, width, seed):
    return floats(rows, 8, seed=seed) @ floats(8, width) + floats(rows, width, seed=seed) / 4


@pytest.mark.parametrize(("block_size", "bits"), [(32, 4), (64, 4), (256, 4), (32, 8.5)])
def test_files_have_the_size_asked_for_and_agree(block_size, bits, tmp_path):
    graph, x = mlp(2, 256), floats(9, 256)
    quantized = int4(graph, block_size=block_size, bits=bits)
    assert {(x.bits, x.elements) for x in formats(quantized)} == {(4, block_size) if bits == 4 else (8, 256)}
    got = run(quantized, x)
    assert error(run(graph, x), got) < (0.13 if bits == 4 else 0.01)
    strop.save(quantized, path := tmp_path / "m.onnx")
    assert path.stat().st_size < 2 * 256 * 256 * max(bits, 4 + 16 / block_size) / 8 + 4000
    assert error(got, strop.Session(path, cache=False)(x)) < 1e-3
    assert formats(strop.load(path)) == formats(quantized)
    assert error(got, in_onnx_runtime(path, [x], optimized=True)[0]) < 0.01  # its groups are whole blocks
    strop.save(quantized, path := tmp_path / "m.tflite")
    assert error(got, in_litert(path, [x])[0]) < 0.01  # it does not round the activations


@seeds(4, 100)
def test_compensation_is_optimal_for_each_weight_in_turn(seed):
    """Against the definition: once some weights are rounded, the others move to where the loss is least."""
    rng = np.random.default_rng(seed)
    x, w = correlated(200, 64, seed) * rng.uniform(0.3, 3, 64), rng.standard_normal((64, 5), np.float32)
    blocks, hessian = compensating.rounded(w, 4, 32, [x.T @ x]), compensating._regularized(x.T @ x)
    order, errors = np.argsort(-np.diag(hessian)), w - blocks.real()
    for count, i in enumerate(order):
        done, rest = order[:count], order[count:]
        best = w[i] + np.linalg.solve(hessian[np.ix_(rest, rest)], hessian[np.ix_(rest, done)] @ errors[done])[0]
        np.testing.assert_array_less(abs((best / blocks.scales[i // 32]).clip(-8, 7) - blocks.levels[i]), 0.501)


@pytest.mark.parametrize("span", [2048, 64])
def test_samples_lessen_the_loss_on_other_inputs(span, monkeypatch):
    monkeypatch.setattr(sensitivity, "_LONGEST_SPAN", span)
    graph, x = mlp(2, 128), correlated(100, 128, 1)
    assert loss(graph, int4(graph, [correlated(600, 128, 2)], bits=4), x) < 0.6 * loss(graph, int4(graph, bits=4), x)


@pytest.mark.parametrize("loud", range(3))
def test_the_layer_that_matters_most_gets_eight_bits(loud, native):
    def branches(b, x):
        return sum(b.map("sin", b.dense(x, weights(32, 32, seed=n))) * (1 if n == loud else 0.1) for n in range(3))

    quantized = int4(built(branches, "batch", 32), [floats(100, 32)], bits=6)
    assert [x.bits for x in formats(quantized)] == [8 if n == loud else 4 for n in range(3)]


def test_a_bound_on_the_error_keeps_layers_float():
    graph, x = mlp(), floats(100, 32)
    bound = 0.9 * loss(graph, int4(graph, [x]), x)
    quantized = int4(graph, [x], max_error=bound)
    assert loss(graph, quantized, x) <= bound and 0 < len(formats(quantized)) < 3


def test_a_model_with_no_gradient_is_still_compensated():
    strop.register_op("blocks.Same", lambda x: x, lambda x: x)
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) y = blocks.Same(a) }"
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21, "blocks": 1]>' + text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(64, 64), "w"))
    graph, x = strop.load(model.SerializeToString()), correlated(100, 64, 1)
    assert loss(graph, int4(graph, [correlated(600, 64, 2)]), x) < 0.6 * loss(graph, int4(graph), x)


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_weights_beyond_the_range_of_float16(size):
    graph = built(lambda b, x: b.dense(x, weights(8, 32) * np.float32(size)), "batch", 32)
    assert loss(graph, int4(graph, [floats(100, 32)]), floats(9, 32)) < 0.12


def test_tied_embeddings_are_stored_once(tmp_path):
    b, table, ids = strop.GraphBuilder(), floats(2048, 64), np.array([[3, 2047, -5]])
    b.output("y", b.gather(b.constant(table), b.input("ids", [1, "n"], np.int64)) @ table.T.copy())
    strop.save(int4(b.graph(), [ids], bits=4), tmp_path / "m.onnx")
    strop.save(strop.load(tmp_path / "m.onnx"), path := tmp_path / "again.onnx")
    assert path.stat().st_size < table.size * 4.5 / 8 + 4000
    session = strop.Session(path, cache=False)
    assert program_of(session).weights.size < table.size * 4.5 / 8 + 1000
    assert error(in_onnx_runtime(path, [ids], optimized=True)[0], session(ids)) < 0.01
    for bad in (2048, -2049, 2**32):
        with pytest.raises(strop.InputError, match="no such row"):
            session([[bad]])


def test_a_language_model_from_text(shell, tmp_path):
    folder = write_export(tmp_path / "model", "spelled")
    command = "quantize", "model/model.onnx", "--scheme", "weights-int4", "-o", "model/small.onnx"
    plain = shell.json(*command)
    assert "Python's documentation" in plain["measured_on"] and 0.03 < plain["weight_error"] < 0.1
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(0, 10**6, 1777))), "utf-16")
    report = shell.json(*command, "--data", "text.txt")
    assert "held-out" in report["measured_on"] and report["samples"] > 5
    assert 0 < report["divergence"] < 0.2 and report["perplexity"][1] == pytest.approx(report["perplexity"][0], rel=0.3)
    assert "MatMulNBits" in operators(folder / "small.onnx")
    tokens = np.random.default_rng(0).integers(0, SIZE, 40).tolist()
    logits = strop.LanguageModel(folder / "small.onnx", cache=False).start().feed(tokens, every=True)
    assert error(expected_logits("spelled", tokens), logits) < 0.2
    (tmp_path / "text.txt").write_text("Too short.")
    assert "too short" in shell.error(*command, "--data", "text.txt")


def test_the_command_always_reports_a_loss(shell, tmp_path):
    strop.save(mlp(), "m.onnx")
    command = "quantize", "m.onnx", "--scheme", "weights-int8", "-o", "small.onnx"
    assert "on a made-up input" in shell.text(*command)
    (tmp_path / "text.txt").write_text("Some text.")
    assert "only for a language model" in shell.error(*command, "--data", "text.txt")
    strop.save(built(lambda b, x: b.dense(b.reshape(x, [-1, 33]), weights(8, 33)), "n"), "m.onnx")
    text = shell.text(*command)
    assert "relative error of the weights: 0.00" in text and "give --data" in text

"""A sample of the zoo, which needs PyTorch, and tests that its judge can fail, which do not."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.required import require
from tests.zoo import checking, exports
from tests.zoo.architectures import ARCHITECTURES
from tests.zoo.campaign import NAMES, campaign

SAMPLE = [
    "Wav2Vec2ForCTC-dynamo",
    "WavLM-script",
    "FastSpeech2Conformer-script",
    "DebertaV2-script",
    "LlamaForCausalLM+past-dynamo",
    "T5ForConditionalGeneration-script",
    "SegformerForSemanticSegmentation-script",
    "YolosForObjectDetection-script",
    "LlamaForCausalLM+past-pt2",
    "Bert-compile",
    "ScaledSVC-floats-names-skl2onnx",
    "Columns-table-number-skl2onnx",
    "KNeighborsRegressor-doubles-numbers-skl2onnx",
    "HistGradientBoostingClassifier-gaps-three-skl2onnx",
]


def zoo(*arguments):
    require("python-zoo")
    command = ["python-zoo", "-m", "tests.zoo", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.slow
def test_a_sample_is_right_and_every_weight_counts(tmp_path):
    done = zoo("--folder", tmp_path, *SAMPLE)
    assert done.returncode == 0, done.stdout + done.stderr
    right = [line.split()[1].rstrip(":") for line in done.stdout.splitlines() if line.startswith("right")]
    assert sorted(right) == sorted(SAMPLE), done.stdout
    for name in ("LlamaForCausalLM+past-dynamo", "T5ForConditionalGeneration-script", "WavLM-script"):
        assert all(case.faithful for case in exports.cases_of(tmp_path / name)[:3])
        assert not unnoticed_weights(tmp_path / name)


def unnoticed_weights(folder):
    """The matrices that can be 10% larger while the outputs stay within their tolerance."""
    import onnxruntime

    model, case = onnx.load(folder / "model.onnx"), exports.cases_of(folder)[0]
    matrices = [x for x in model.graph.initializer if x.data_type == x.FLOAT and np.sum(np.array(x.dims) > 1) > 1]
    assert len(matrices) > 10
    options, unnoticed = onnxruntime.SessionOptions(), []
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for tensor in matrices:
        weights = numpy_helper.to_array(tensor)
        larger = weights.copy()
        larger.flat[::2] *= 1.1  # only every other one, since a norm would undo a common factor
        tensor.raw_data = larger.tobytes()
        outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, case.feeds)
        tensor.raw_data = weights.tobytes()
        if exports.distance(outputs, case.outputs) <= case.tolerance:
            unnoticed.append(tensor.name)
    return unnoticed


def test_the_zoo_has_over_a_hundred_architectures():
    assert len({architecture.model_class for architecture in ARCHITECTURES.values()}) > 100
    assert set(SAMPLE) <= set(NAMES)


def save(folder, signature, body):
    folder.mkdir(exist_ok=True)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {signature} {{ {body} }}')
    onnx.save(model, folder / "model.onnx")


VECTORS = [np.linspace(1, 2, length, dtype=np.float32) for length in (3, 1, 9)]
ROOTS = [({"x": x}, [np.sqrt(x)]) for x in VECTORS]
UNARY = "(float[n] x) => (float[n] y)"


def test_a_kept_export_is_checked_again_and_a_wrong_answer_fails(tmp_path, capsys):
    folder = tmp_path / "Bert-script"
    save(folder, UNARY, "y = Sqrt(x)")
    exports.record(folder, ROOTS)
    assert campaign(["Bert-script"], tmp_path, None)
    save(folder, UNARY, "power = Constant<value_float = 0.501>() y = Pow(x, power)")
    assert not campaign(["Bert-script"], tmp_path, None)
    assert "FAILED   Bert-script: run 1 is wrong by 6.9e-04" in capsys.readouterr().out
    assert not campaign(["Bert-dynamo"], tmp_path, "check")  # nothing was checked


def test_an_export_that_differs_from_its_source_is_judged_by_onnx_runtime(tmp_path):
    save(tmp_path, UNARY, "y = Neg(x)")
    exports.record(tmp_path, ROOTS)
    assert [case.faithful for case in exports.cases_of(tmp_path)] == [False] * 3
    assert checking.fault_of(tmp_path) is None


def test_shapes_that_onnx_runtime_refuses_are_left_out(tmp_path):
    save(tmp_path / "one", "(float[3] x) => (float[3] y)", "y = Sqrt(x)")
    exports.record(tmp_path / "one", ROOTS)
    assert len(exports.cases_of(tmp_path / "one")) == 1
    save(tmp_path / "none", "(float[4] x) => (float[4] y)", "y = Sqrt(x)")
    exports.record(tmp_path / "none", ROOTS)
    assert "ONNX Runtime does not run it" in exports.why_unusable(tmp_path / "none")


def test_a_second_compilation_fails(tmp_path):
    save(tmp_path, "(float[2, 3] x, int64[1] axes) => (float[n] y)", "y = ReduceSum<keepdims = 0>(x, axes)")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    exports.record(tmp_path, [({"x": x, "axes": np.array([axis])}, [x.sum(axis)]) for axis in (0, 1)])
    assert checking.fault_of(tmp_path) == "it compiles again: [1, 2] compilations after each run"


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (np.array([np.nan, 1]), np.array([1.0, 1])),
        (np.array([1.0, 1]), np.array([np.nan, 1])),
        (np.array([-3e38, 1.01]), np.array([-3e38, 1])),
        (np.ones((1, 2)), np.ones(2)),
        (np.array([100_001]), np.array([100_000])),
        ([{"a": 0.25, "b": 0.75}], [{"b": 0.25, "a": 0.75}]),
        ([np.ones(2)], [np.ones(2), np.ones(2)]),
    ],
)
def test_differences_that_an_average_would_hide(got, expected):
    assert exports.distance(got, expected) > exports.SOUND
    assert exports.distance(expected, expected) == 0

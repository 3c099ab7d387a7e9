"""Parquet in, and the types of the columns that come out."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import strop
from strop.ir.types import Quantization
from tests.batch import helpers
from tests.batch.helpers import EXAMPLES, failures, triples, write_model, write_table
from tests.formats.models import model

pytestmark = pytest.mark.usefixtures("shell")

MATRICES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
FLAT = MATRICES.reshape(4, 6).tolist()
RAY_TENSOR = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2, 3]"}


def batch(*options, inputs="in.parquet", **others):
    return helpers.batch(*options, inputs=inputs, **others)


def permuted():
    type_ = pa.fixed_shape_tensor(pa.float32(), [3, 2], permutation=[1, 0])
    stored = MATRICES.transpose(0, 2, 1).reshape(4, 6).tolist()
    column = pa.ExtensionArray.from_storage(type_, pa.array(stored, type_.storage_type))
    assert np.array_equal(column.to_numpy_ndarray(), MATRICES)
    return column


FORMS = {
    "nested": ("n, h, w", pa.array(MATRICES.tolist())),
    "integers": ("n, h, w", pa.array(MATRICES.astype(int).tolist())),
    "with a batch axis": ("n, h, w", pa.array(MATRICES[:, None].tolist())),
    "fixed": ("n, h, w", pa.array(MATRICES.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2))),
    "large": ("n, h, w", pa.array(MATRICES.tolist(), pa.large_list(pa.large_list(pa.float32())))),
    "flat": ("n, 2, 3", pa.array(FLAT)),
    "tensor": ("n, h, w", pa.FixedShapeTensorArray.from_numpy_ndarray(MATRICES)),
    "permuted tensor": ("n, h, w", permuted()),
    "varying tensor": ("n, h, w", pa.array([{"data": row, "shape": [2, 3]} for row in FLAT])),
    "Ray's tensor": ("n, h, w", pa.array(FLAT)),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_tensor(form):
    shape, column = FORMS[form]
    write_model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")
    field = pa.field("x", column.type, metadata=RAY_TENSOR if form == "Ray's tensor" else None)
    pq.write_table(pa.table([column], schema=pa.schema([field])), "in.parquet")
    assert batch() == {"source": ["in.parquet"] * 4, "row": [0, 1, 2, 3], "y": (-MATRICES).tolist()}


def test_scalars_and_text():
    write_model(
        "(float[n, 1] a, int64[n] b, string[n] s) => (float[n, 1] y, int64[n] z, string[n] t)"
        "{ y = Neg(a) z = Abs(b) t = Identity(s) }"
    )
    write_table(a=[1.5, 2.5], b=pa.array([-3, 4], pa.int8()), s=pa.array(["é", ""]).dictionary_encode())
    result = batch()
    assert (result["y"], result["z"], result["t"]) == ([[-1.5], [-2.5]], [3, 4], ["é", ""])


def test_nulls_and_ragged_rows_cost_only_themselves():
    write_model("(float[n, h, w] x) => (float[n, h, w] y) { y = Neg(x) }")
    write_table(x=[[[1.0]], None, [[1, None]], [[1, 2], [3]], [None], [[2, 3]], [[]]], id=list("abcdefg"))
    result = batch()
    assert (result["id"], result["y"]) == (["a", "f", "g"], [[[-1]], [[-2, -3]], [[]]])
    assert [(failure["row"], failure["error"].removeprefix("column 'x': ")) for failure in failures()] == [
        (1, "it is null"),
        (2, "it holds a null"),
        (3, "its lists differ in length"),
        (4, "it holds a null"),
    ]
    assert batch() == result


@pytest.mark.parametrize("structs", [False, True])
def test_encoded_pictures(structs):
    content = Path(shutil.copy(EXAMPLES / "seven.png", ".")).read_bytes()
    cells = [content, b"no picture", None, content]
    if structs:
        cells = [{"bytes": cell, "path": None} for cell in cells[:3]] + [{"bytes": None, "path": "seven.png"}]
    write_table(photo=cells, label=[7, 0, 0, 7])
    result = batch(model=EXAMPLES / "digits.onnx")
    assert np.argmax(result["digit"], 1).tolist() == result["label"] == [7, 7]
    assert [failure["row"] for failure in failures()] == [1, 2]


def test_a_folder_of_files_that_differ():
    write_model()
    write_table("in/a.parquet", x=triples(120).tolist(), id=pa.array(range(120), pa.int32()))
    write_table("in/day=2/000000_0", x=[[1, 1, 1]], id=[2**40], note=["new"])
    write_table("in/empty.parquet", x=pa.array([], pa.list_(pa.float32())))
    write_table("in/other.parquet", z=[1])
    Path("in/cut.parquet").write_bytes(Path("in/a.parquet").read_bytes()[:-9])
    for name in ("_SUCCESS", "README.md"):
        Path("in", name).touch()
    result = batch(inputs="in")
    assert result["y"] == [*(2 * triples(120)).tolist(), [2, 2, 2]]
    assert (result["id"], result["note"]) == ([*range(120), 2**40], [None] * 120 + ["new"])
    assert [(failure["source"], failure["row"]) for failure in failures()] == [
        ("cut.parquet", None),
        ("other.parquet", None),
    ]
    assert batch(inputs="in") == result


def test_a_damaged_row_group_costs_only_its_rows():
    write_model()
    write_table(x=triples(150).tolist())
    data = bytearray(Path("in.parquet").read_bytes())
    start = pq.read_metadata("in.parquet").row_group(1).column(0).data_page_offset
    data[start : start + 16] = b"\xff" * 16
    Path("in.parquet").write_bytes(data)
    assert batch()["row"] == [*range(50), *range(100, 150)]
    assert [failure["row"] for failure in failures()] == [*range(50, 100)]


def test_columns_are_chosen_and_carried_through(shell):
    write_model()
    frame = pd.DataFrame({"a.b": list(triples(2)), "other": list(-triples(2)), "y": [1, 2], "source": ["p", None]})
    frame["when"], frame["kind"] = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), pd.Categorical(["u", "v"])
    frame.to_parquet("in.parquet")
    assert "--column x=COLUMN" in shell.error("batch", "m.onnx", "in.parquet", "-o", "out")
    assert "'z' to keep" in shell.error("batch", "m.onnx", "in.parquet", "-o", "out", "--column", "a.b", "--keep", "z")

    for _ in range(2):
        batch("--column", "x=a.b")
    result = pd.read_parquet("out")
    assert list(result) == ["source", "row", "other", "input_y", "input_source", "when", "kind", "y"]
    assert np.array_equal(np.stack(result["y"]), 2 * triples(2))
    pd.testing.assert_frame_equal(result[["when", "kind"]], frame[["when", "kind"]])
    assert list(batch("--column", "other", "--keep", "other", out="few")) == ["source", "row", "other", "y"]


def test_no_rows_still_give_the_columns():
    write_model()
    write_table(x=pa.array([], pa.list_(pa.float32())))
    assert batch() == batch() == {"source": [], "row": [], "y": []}


def test_types_that_parquet_lacks():
    write_model(
        "(float[n, 2] x) => (bfloat16[n, 2] half, bool[n, 2] row, seq(float) parts)"
        "{ half = Cast<to=16>(x) row = Cast<to=9>(x) parts = SequenceConstruct(x, x) }"
    )
    write_table(x=[[0, 1.5], [2, 3]])
    result = batch()
    assert (result["half"], result["output_row"]) == ([[0, 1.5], [2, 3]], [[False, True], [True, True]])
    assert json.loads(result["parts"][1]) == [[[2, 3]], [[2, 3]]]


def test_a_classifier_that_gives_maps():
    proto = model(
        "(float[n, 2] x) => (seq(map(int64, float)) p) { p = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 9]>(x) }"
    )
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    onnx.save(proto, "m.onnx")
    write_table(x=[[0.25, 0.75], [1, 0]])
    assert list(map(json.loads, batch()["p"])) == [[{"4": 0.25, "9": 0.75}], [{"4": 1, "9": 0}]]


def test_quantized_outputs():
    b = strop.GraphBuilder()
    b.output("y", b.quantize(b.input("x", [1, 2], "float32"), "int8", Quantization.of(0.5, 3)))
    strop.save(b.graph(), "m.tflite")
    write_table(x=[[1.0, -2.0]])
    assert batch(model="m.tflite")["y"] == [[5, -1]]
    assert batch("--dequantize", model="m.tflite", out="real")["y"] == [[1, -2]]

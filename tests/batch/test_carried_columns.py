"""Columns that are carried through must be readable in the results, as Arrow and pandas read them in the inputs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.batch.helpers import batch, triples, write_model, write_table

pytestmark = pytest.mark.usefixtures("shell")


def categories(stem, count=100):
    """As pandas writes a column with under 128 categories."""
    return pa.DictionaryArray.from_arrays(pa.array(range(count), pa.int8()), [f"{stem}{i}" for i in range(count)])


COLUMNS = {
    "categories": categories,
    "in a list": lambda stem: pa.ListArray.from_arrays(list(range(101)), categories(stem)),
    "in a fixed list": lambda stem: pa.FixedSizeListArray.from_arrays(categories(stem), 1),
    "in a struct": lambda stem: pa.StructArray.from_arrays([categories(stem), pa.array([stem] * 100)], ["a", "b"]),
    "in a map": lambda stem: pa.MapArray.from_arrays(list(range(101)), pa.array(["k"] * 100), categories(stem)),
    "in one file only": lambda stem: categories(stem) if stem == "a" else pa.array([stem] * 100),
    "views": lambda stem: pa.array([stem] * 100, pa.string_view()),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_of_several_files_reads_back(kind):
    write_model()
    for stem in "ab":
        write_table(f"in/{stem}.parquet", x=[None, *triples(99).tolist()], c=COLUMNS[kind](stem))
    expected = [value for stem in "ab" for value in COLUMNS[kind](stem).to_pylist()[1:]]
    assert batch()["c"] == batch()["c"] == expected
    assert len(pd.read_parquet("out")) == 198


def test_ordered_categories_keep_their_order():
    write_model()
    size = pd.Categorical(["large", "small"], ["small", "medium", "large"], ordered=True)
    pd.DataFrame({"x": list(triples(2)), "size": size}).to_parquet("in.parquet")
    batch(inputs="in.parquet")
    pd.testing.assert_series_equal(pd.read_parquet("out")["size"], pd.Series(size, name="size"))


def write_partitions(**columns):
    table = pa.table({"x": triples(4).tolist(), "id": range(4), **columns})
    pq.write_to_dataset(table, "in", partition_cols=list(columns))


def test_hive_partitions_are_columns():
    write_model()
    write_partitions(year=[2023, -1, None, 2023], city=["New York", "a/b=c", "7", None], y=[2**40, 1, 1, 1])
    expected, found = pq.read_table("in").to_pydict(), batch()
    assert list(found) == ["source", "row", "id", "year", "city", "input_y", "y"]
    assert [found[name] for name in ("id", "year", "city", "input_y")] == [
        expected[name] for name in ("id", "year", "city", "y")
    ]
    assert list(batch("--keep", "city", out="few")) == ["source", "row", "city", "y"]


def test_a_partition_feeds_an_input():
    write_model("(float[n, 3] x, int32[n] k) => (int32[n] y) { y = Add(k, k) }")
    write_partitions(k=[1, 2, 3, 4])
    assert batch()["y"] == [2, 4, 6, 8]


def test_a_file_s_own_column_wins_over_its_folder():
    write_model()
    Path("in").mkdir()
    write_table("in/k=1/a.parquet", x=triples(1).tolist(), k=["own"])
    assert batch()["k"] == ["own"]


def test_a_later_partition_may_change_the_type():
    write_model()
    write_partitions(year=[2023] * 4)
    assert batch()["year"] == [2023] * 4
    write_table("in/year=unknown/a.parquet", x=triples(1).tolist(), id=[4])
    assert batch()["year"] == ["2023"] * 4 + ["unknown"]


@pytest.mark.parametrize("kind", ["categories", "in a list", "in a struct"])
def test_parts_with_narrow_indices_and_no_partitions_are_migrated(kind):
    """They are as the first release wrote them, and cannot be read as they are."""
    write_model()
    Path("in").mkdir()
    for year, stem in enumerate("ab"):
        write_table(f"in/year={year}/0.parquet", x=triples(100).tolist(), c=COLUMNS[kind](stem))
    expected = batch(out="now")
    records = [json.loads(pq.read_metadata(x).metadata[b"strop.batch"]) for x in Path("now").glob("*.parquet")]
    record = records[0] | {"sources": {k: x for each in records for k, x in each["sources"].items()}}
    table = pq.read_table("now").drop_columns("year")
    table = table.set_column(2, "c", pa.chunked_array([COLUMNS[kind](stem) for stem in "ab"]))
    Path("out").mkdir()
    with pq.ParquetWriter("out/part-000000.parquet", table.schema, use_dictionary=["source"]) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"strop.batch": json.dumps(record)})
    with pytest.raises(pa.ArrowInvalid):
        pq.read_table("out")

    assert batch() == expected
    assert [part.name for part in Path("out").glob("*.parquet")] == ["part-000000.parquet"]
    shutil.copytree("in/year=0", "in/year=2")
    assert batch()["year"] == [0] * 100 + [1] * 100 + [2] * 100

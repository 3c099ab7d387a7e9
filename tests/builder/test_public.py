"""What users see of the builder is what its page promises."""

import inspect
import re
from pathlib import Path

import strop

PAGE = (Path(__file__).parents[2] / "docs/builder.md").read_text(encoding="utf-8")


def test_the_methods_and_their_parameters_are_those_on_the_page():
    cells = [row.split(" | ")[0] for row in PAGE.splitlines() if row.startswith("| `")]
    listed = dict(call for cell in cells for call in re.findall(r"`([a-z_0-9]+)\((.*?)\)`", cell))
    b = strop.GraphBuilder()
    assert {name for name in dir(b) if not name.startswith("_")} == {*listed, "metadata"}
    for name, parameters in listed.items():
        assert list(inspect.signature(getattr(b, name)).parameters) == re.findall(r"(?:^|, )\*?(\w+)", parameters), name


def test_values_and_graphs_show_only_what_is_promised():
    b = strop.GraphBuilder()
    b.metadata["author"] = "nobody"
    b.output("y", x := b.input("x", [2]))
    assert dir(x) == ["dtype", "quantization", "rank", "shape", "size"]
    assert dir(b.graph()) == ["inputs", "metadata", "outputs"]
    assert b.graph().metadata == {"author": "nobody"}

"""A model's words stay text, in generated code and in every file of an export."""

import json
import re
import runpy

import numpy as np
import pytest
from onnx import TensorProto, helper

import strop
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.targets import host_target
from tests.aot.devices import DEVICES, shell
from tests.required import require

# Each piece would end a string, a comment or a line in one of the languages, or be expanded by it.
HOSTILE = (
    '"\'\\ */ /* ??/\n#error\r;ret void } @x %v1 {0} {} ${x} `id` $(id) ]=] """ </script> \u2028 é中 @MARK@ net %s%n\\'
)
X, INDEX = np.float32([[1, 2], [3, 4], [5, 6]]), np.array([2])


def lookup(folder, word):
    """Every name in it has the word, as has its file's as far as a file system allows."""
    x, index, y = (f"{word}{kind}" for kind in "xiy")
    inputs = [
        helper.make_tensor_value_info(x, TensorProto.FLOAT, [word, 2]),
        helper.make_tensor_value_info(index, TensorProto.INT64, [f"{word}n"]),
    ]
    nodes = [helper.make_node("Gather", [x, index], [word], word), helper.make_node("Relu", [word], [y], word)]
    graph = helper.make_graph(nodes, word, inputs, [helper.make_tensor_value_info(y, TensorProto.FLOAT, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], producer_name=word, doc_string=word)
    helper.set_model_props(model, {word: word})
    path = folder / re.sub(r'[\0-\x1f/\\:*?<>|"]', "", f"{word}.onnx")
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("word", [HOSTILE, HOSTILE + "\0", "%v1", "lane8"], ids=range(4))
def test_names_leave_no_trace_in_the_ir(word, tmp_path):
    own, plain = (generate(strop.load(lookup(tmp_path, w)), host_target()).module.text for w in (word, "plain"))
    assert own == plain


def test_names_come_back_in_results_and_errors(backend, tmp_path):
    for _ in range(2):  # the second time from the cache
        session = strop.Session(lookup(tmp_path, HOSTILE), backend=backend)
        assert session.run({HOSTILE + "x": X, HOSTILE + "i": INDEX})[HOSTILE + "y"].tolist() == [[5, 6]]
        with pytest.raises(strop.InputError) as caught:
            session(X, INDEX + 1)
        assert repr(HOSTILE) in str(caught.value)


def test_c_cmake_and_python(tmp_path):
    (host := DEVICES["host"]).require()
    for folder, word in {"own": HOSTILE, "plain": "plain"}.items():
        strop.export(lookup(tmp_path, word), tmp_path / folder, target=host.target, shared=word == HOSTILE)
    own, plain = tmp_path / "own", tmp_path / "plain"
    for name in ("CMakeLists.txt", "net_threads.c"):
        assert (own / name).read_bytes() == (plain / name).read_bytes()
    host.build(own, "example.c")
    X.tofile(own / "x")
    INDEX.tofile(own / "i")
    assert host.run(own, "x", "i", "y") == f"{HOSTILE}y: [1, 2]\n".replace("\r", "\n")
    model = runpy.run_path(own / "net.py")["Model"]()
    assert model.inputs[0]["shape"] == [HOSTILE, 2]
    assert model.run({HOSTILE + "x": X, HOSTILE + "i": INDEX})[HOSTILE + "y"].tolist() == [[5, 6]]


def test_javascript(tmp_path):
    require("node")
    strop.export(lookup(tmp_path, HOSTILE), tmp_path, target="wasm32")
    (tmp_path / "test.mjs").write_text("""
        import { load, inputs } from "./net.mjs";
        const x = { data: Float32Array.of(1, 2, 3, 4), shape: [2, 2] }, i = { data: BigInt64Array.of(1n), shape: [1] };
        const results = (await load()).run({ [inputs[0].name]: x, [inputs[1].name]: i });
        console.log(JSON.stringify(Object.entries(results).map(([name, y]) => [name, ...y.data])));
    """)
    assert json.loads(shell("node", "test.mjs", cwd=tmp_path)) == [[HOSTILE + "y", 3, 4]]

"""Faults that mutations have found, and attributes that would give a wrong answer if they were let through."""

import numpy as np
import onnx
import pytest
from onnx import defs, helper, numpy_helper

import strop
from strop.formats.onnx.read import OPERATORS
from strop.formats.onnx.read.attributes import checked
from strop.formats.onnx.read.registry import full_name
from tests.formats.onnx.helpers import Fixed, floats, ints, one_node, parsed, real, run

X, IMAGE, FILTER, STEPS = real(2, 3), real(1, 2, 4, 4), Fixed(real(2, 2, 3, 3)), real(5, 1, 3)
BYTES = np.ones((2, 3), "uint8")


def _tree(**changes):
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.0] * 3}
    nodes |= {"modes": ["BRANCH_LT", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    targets = {"treeids": [0], "nodeids": [1], "ids": [0], "weights": [1.0]}
    attributes = {f"nodes_{k}": v for k, v in nodes.items()} | {f"target_{k}": v for k, v in targets.items()}
    return one_node("ai.onnx.ml.TreeEnsembleRegressor", X, opset=3, **{"n_targets": 1, **attributes, **changes})


def _rnn(directions=1, **attributes):
    return one_node("RNN", STEPS, Fixed(real(directions, 2, 3)), Fixed(real(directions, 2, 2)), **attributes)


def _sparse(indices, shape):
    tensor = helper.make_sparse_tensor(*map(numpy_helper.from_array, (floats(1), indices)), shape)
    return one_node("Constant", sparse_value=tensor)


def _graph(nodes):
    return parsed(f"g (float[2] x, int64 n) => (float[] y) {{ {nodes} }}"), {}


FAULTS = {
    # Attributes of another type, or out of range.
    "'axis' must be an integer, got \\[1\\]": one_node("Softmax", X, axis=[1]),
    "'transA' must be an integer, got 'no'": one_node("Gemm", X, X, transA="no"),
    "'then_branch' must be a graph": one_node("If", np.array(True), then_branch=1, else_branch=1),
    "'blocksize' must be an integer from 1": one_node("SpaceToDepth", IMAGE, blocksize=0),
    "'strides' must be a list, each item an integer from 1": one_node("Conv", IMAGE, FILTER, strides=[0, 1]),
    "'batch_dims' must be an integer from 0": one_node("GatherND", X, ints([0]), batch_dims=-1),
    "'p' must be a positive number": one_node("GlobalLpPool", IMAGE, p=0),
    "'value' must be a tensor of one element": one_node("ConstantOfShape", ints(2), value=numpy_helper.from_array(X)),
    "no element type 'REAL'": one_node("Cast", X, to="REAL", opset=1),
    "'reduction' must be STRING": one_node("NegativeLogLikelihoodLoss", X, ints(0, 1), reduction=1),
    "no opset -1": one_node("Relu", X, opset=-1),
    # Attributes that contradict the inputs.
    r"kernel_shape is \[2, 2\], but": one_node("Conv", IMAGE, FILTER, kernel_shape=[2, 2]),
    "cannot have the pads": one_node("ConvTranspose", IMAGE, FILTER, pads=[-1, 0, 0, 0]),
    "output_shape .* does not suit": one_node("ConvTranspose", IMAGE, FILTER, output_shape=[6]),
    "reaches beyond the longest axis": one_node("MaxPool", IMAGE, kernel_shape=[1, 1], pads=[0, 0, 0, 1 << 32]),
    "hidden_size and the size": _rnn(hidden_size=3),
    "directions and of sets of weights": _rnn(2),
    "clip must be positive": _rnn(clip=-1.0),
    "number of outputs must be 3": one_node("Split", X, axis=1, num_outputs=3, outputs=2),
    "number of sizes must be 1": one_node("Split", X, Fixed(ints(1, 1))),
    r"axes \[0, -2\] repeat": one_node("Slice", X, *(Fixed(ints(*n)) for n in ([0, 0], [1, 2], [0, -2]))),
    "starts, ends, axes and steps": one_node("Slice", X, Fixed(ints(0, 0)), Fixed(ints(1))),
    r"axes \[0, 0\] repeat": one_node("ReverseSequence", X, ints(1, 1), batch_axis=0),
    "labels that repeat": one_node("Einsum", X, equation="ij->ii"),
    "cannot read the equation": one_node("Einsum", X, equation="i.->i"),
    "numbers of scales and of axes": one_node("Resize", X, None, Fixed(floats(2))),
    "a scale must be positive": one_node("Resize", X, None, Fixed(floats(1, 1e-30))),
    "copies an axis": one_node("Reshape", X, Fixed(ints(2, 3, 0))),
    # Inputs of another rank, size or type.
    "input 0 must have rank 2, got": one_node("EyeLike", IMAGE),
    "input 0 must have one element": one_node("If", np.ones(2, bool)),
    "k must be one number": one_node("TopK", X, ints(1, 1), outputs=2),
    "must be at least 0, got -1": one_node("Tile", X[:0], Fixed(ints(-1, 1))),
    "'axes' must be integers": one_node("ReduceSum", X, Fixed(floats(0.5))),
    "grid's coordinates": one_node("GridSample", IMAGE, real(1, 2, 2, 3)),
    "random numbers must be floats": one_node("Bernoulli", ints(1)),
    "zero points .* do not suit": one_node("DequantizeLinear", BYTES, Fixed(X[0]), Fixed(BYTES[0, :2])),
    "300.0 cannot be held as uint8": one_node("Pad", BYTES, pads=[1] * 4, value=300.0, opset=2),
    # Trees.
    "have different lengths": _tree(nodes_featureids=[0]),
    "a node that it does not have": _tree(nodes_truenodeids=[7, 0, 0]),
    "a target that it does not have": _tree(target_ids=[1]),
    "no test 'NEAR'": _tree(nodes_modes=["BRANCH_NEAR", "LEAF", "LEAF"]),
    # Stored tensors, and the graph itself.
    r"has the shape \[-2\]": _sparse(ints(0), [-2]),
    "indices of sparse tensor": _sparse(ints(-1), [2]),
    "are on a cycle": _graph("a = Add(x, y) y = Relu(a)"),
    "nodes 0 and 1 both produce the tensor 'y'": _graph("y = Relu(x) y = Neg(x)"),
    "inputs of its body must be 3": _graph("y = Loop <body = b (int64 i) => (bool c) { c = Less(i, n) }> (n, , x)"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(strop.StropError, match=f"^the model: .*{message}") as caught:
        strop.load(FAULTS[message][0])
    assert caught.value.__cause__ is None


def test_what_the_schemas_allow_is_accepted():
    samples = {"INT": 1, "FLOAT": 1.0, "STRING": "", "TENSOR": floats(1), "SPARSE_TENSOR": floats(1), "GRAPH": print}
    unread = {"consumed_inputs", "locale", "nodes_hitrates", "nodes_hitrates_as_tensor", "ratio", "seed", "type"}
    for schema in defs.get_all_schemas_with_history():
        if full_name(schema.domain, schema.name) in OPERATORS:
            for name in schema.attributes.keys() - unread:
                kind = schema.attributes[name].type.name
                checked(schema.name, name, samples[kind] if kind in samples else [samples[kind[:-1]]])


def test_a_stored_bool_may_be_any_byte(backend):
    model = onnx.ModelProto.FromString(one_node("Xor", np.ones(2, bool), Fixed(np.ones(2, bool)))[0])
    model.graph.initializer[0].raw_data = b"\x02\x00"
    assert run(model.SerializeToString(), {"in0": np.ones(2, bool)}, backend)[0].tolist() == [False, True]


def test_arithmetic_on_sizes_wraps_as_it_would_in_a_run(backend):
    text = """g (float[N] x) => (int64[1] y) {
        n = Shape(x) k = Constant <value = int64 {4611686018427387905}> () a = Mul(n, k) y = Mul(a, k) }"""
    assert run(parsed(text), {"x": real(3)}, backend)[0] == ints(3) * (2**62 + 1) * (2**62 + 1)

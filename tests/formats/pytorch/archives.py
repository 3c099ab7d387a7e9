"""Writes small .pt2 files without PyTorch."""

import io
import json
import zipfile

import numpy as np

ROWS = "Symbol('s0', positive=True, integer=True)"
LEAF = {"type": None, "context": None, "children_spec": []}


def size(x):
    return {"as_int": x} if isinstance(x, int) else {"as_expr": {"expr_str": x, "hint": {"as_int": 2}}}


def meta(*shape, strides=None, offset=0):
    """Of float32. Only the first size may be a formula."""
    strides = strides or [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    sizes = {"sizes": list(map(size, shape)), "strides": list(map(size, strides)), "storage_offset": size(offset)}
    return {"dtype": 7, "layout": 7, **sizes}


def tensor(name):
    return {"as_tensor": {"name": name}}


def node(target, result, **arguments):
    inputs = [{"name": key, "arg": tensor(x) if isinstance(x, str) else x} for key, x in arguments.items()]
    return {"target": f"torch.ops.aten.{target}", "inputs": inputs, "outputs": [tensor(result)], "name": result}


def sequence(*children):
    return {"type": "builtins.tuple", "context": "null", "children_spec": list(children)}


RNG = np.random.default_rng(0)
WEIGHT, BIAS = RNG.normal(size=(4, 3)).astype(np.float32), RNG.normal(size=4).astype(np.float32)


def expected(x):
    return np.maximum(x @ WEIGHT.T + BIAS, 0)


def dense():
    """The members of a linear layer and a ReLU in place. Both weights lie in one storage, the matrix transposed."""
    graph = {
        "inputs": [tensor("p_weight"), tensor("p_bias"), tensor("x")],
        "nodes": [
            node("linear.default", "linear", input="x", weight="p_weight", bias="p_bias"),
            node("relu_.default", "relu", self="linear"),
        ],
        "outputs": [tensor("linear")],
        "tensor_values": {"p_weight": meta(4, 3), "p_bias": meta(4), "x": meta(ROWS, 3)},
        "sym_int_values": {},
    }
    graph["tensor_values"] |= {"linear": meta(ROWS, 4), "relu": meta(ROWS, 4)}
    parameters = [{"parameter": {"parameter_name": name}} for name in ("weight", "bias")]
    trees = {"in_spec": json.dumps([1, sequence(sequence(LEAF), sequence())]), "out_spec": json.dumps([1, LEAF])}
    module = {
        "graph": graph,
        "signature": {"input_specs": [*parameters, {"user_input": {}}], "output_specs": [{"user_output": {}}]},
        "module_call_graph": [{"signature": {**trees, "forward_arg_names": ["x"]}}],
    }
    stored = {"weight": meta(4, 3, strides=[1, 4]), "bias": meta(4, offset=12)}
    payload = {"path_name": "weight_0", "is_param": True, "use_pickle": False}
    return {
        "data/weights/weight_0": WEIGHT.T.tobytes() + BIAS.tobytes(),
        "data/weights/model_weights_config.json": {
            "config": {k: {**payload, "tensor_meta": x} for k, x in stored.items()}
        },
        "data/constants/model_constants_config.json": {"config": {}},
        "models/model.json": {"graph_module": module, "range_constraints": {}, "schema_version": {"major": 8}},
        "archive_format": b"pt2",
    }


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(f"model/{name}", content if isinstance(content, bytes) else json.dumps(content))
    return file.getvalue()

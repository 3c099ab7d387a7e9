"""Prototxts and caffemodels. Where a mutation changes sizes the weights are mostly made up, so that they still fit."""

import os

import numpy as np

from strop.formats.caffe.read import OPERATORS
from strop.formats.caffe.read.text import parse
from tests.formats.caffe import test_files
from tests.formats.caffe.helpers import blob, caffemodel, declared, field, layer, normal, varint
from tests.formats.caffe.test_layers import NUMPY, OPENCV
from tests.mutations.mutants import REALS, Mutant, altered, damaged, int32, int64, with_odd_elements

os.environ["STROP_MAX_MADE_UP"] = str(1 << 24)  # a sound network may ask for gigabytes

_OTHERS = [
    ("LSTM", "recurrent_param { num_output: 2 }", [(3, 2, 4), (3, 2)], [(8, 4), (8,), (8, 2)]),
    (
        "RNN",
        "recurrent_param { num_output: 2 expose_hidden: true }",
        [(3, 1, 4), (3, 1), (1, 1, 2)],
        [(2, 4), (2,), (2, 2), (2, 2), (2,)],
        2,
    ),
    ("DetectionOutput", "detection_output_param { num_classes: 2 keep_top_k: 3 }", [(1, 8), (1, 4), (1, 2, 8)], []),
    ("Embed", "embed_param { num_output: 3 input_dim: 5 }", [(4,)], [(5, 3), (3,)]),
    ("BatchNorm", "", [(2, 3, 2)], [(3,), (3,), (1,)]),
    ("BatchReindex", "", [(4, 2), (3,)], []),
    ("Filter", "", [(4, 2), (4,)], []),
    ("Split", "", [(4, 2)], [], 2),
    ("MemoryData", "memory_data_param { batch_size: 2 channels: 1 height: 3 width: 4 }", [], [], 2),
    ("Input", "input_param { shape { dim: 2 dim: 3 } }", [], []),
]


def _original(kind, options, shapes, blobs, tops=1):
    bottoms, tops = [f"x{i}" for i in range(len(shapes))], [f"y{i}" for i in range(1 if callable(tops) else tops)]
    return declared(shapes) + layer(kind, options, bottoms, tops), {"it": normal(*blobs)}, kind


ORIGINALS = [_original(*case) for case in (*OPENCV, *NUMPY, *_OTHERS * 2)]
ORIGINALS += [(text, test_files.WEIGHTS, "two layers") for text in (test_files.NEW, test_files.OLD) * 2]

_WORDS = ["true", "false", "MAX", "AVE", "SUM", "PROD", "FLOOR", "TRAIN", "CORNER_SIZE", "WITHIN_CHANNEL", "x", ""]
_FILLERS = [{"type": ["bilinear"]}, {"value": ["2"]}, {"type": ["xavier"]}]


def _text(message):
    def value(x):
        return f"{{ {_text(x)} }}" if isinstance(x, dict) else f'"{x}"'

    return " ".join(f"{name}: {value(x)}" for name, values in message.items() for x in values)


def _blocks(message):
    return [
        message,
        *(inner for values in message.values() for x in values if isinstance(x, dict) for inner in _blocks(x)),
    ]


def _layer(net, rng):
    return rng.choice([x for x in (*net.get("layer", ()), *net.get("layers", ())) if isinstance(x, dict)] or [{}])


def _value(kind, rng, old=0):
    """One that suits this entry of a schema."""
    if isinstance(kind, dict):
        name = rng.choice(list(kind))
        return {name: [_value(kind[name], rng)]}
    if isinstance(kind, list):
        return _value(kind[0], rng, old)
    if isinstance(kind, tuple):
        return rng.choice(kind)
    near = int(old) if str(old).isdecimal() else 1
    choices = {int: [int32(rng, near)], float: REALS, bool: _WORDS[:2], dict: _FILLERS}
    chosen = rng.choice(choices.get(kind if isinstance(kind, type) else type(kind), _WORDS))
    return dict(chosen) if isinstance(chosen, dict) else str(chosen)


def _option(net, rng):
    it = _layer(net, rng)
    operator = OPERATORS.get(str(*it.get("type", [])[:1]))
    if not operator or not operator.block:
        return _input_shape(net, rng)
    options = next((x for x in it.get(operator.block, ()) if isinstance(x, dict)), {})
    name = rng.choice([name for name, kind in operator.schema.items() if kind is not None])
    kind, old = operator.schema[name], options.get(name, [])
    options[name] = altered(old, lambda x: _value(kind, rng, x), rng)[: None if isinstance(kind, list) else 1]
    it[operator.block] = [options]
    return f"{name} {options[name]}"


def _input_shape(net, rng):
    shapes = [block for block in _blocks(net) if "dim" in block] or [{"dim": []}]
    shape = rng.choice(shapes)
    twins = [other for other in shapes if other == shape and rng.random() < 0.7]
    sizes = altered(shape["dim"], lambda old: rng.choice(["-1", "0", "1", _value(int, rng, old)]), rng)
    for other in (shape, *twins):
        other["dim"] = list(sizes)
    return sizes


def _anything(net, rng):
    block = rng.choice(_blocks(net))
    name = rng.choice([*block, rng.choice(["include", "exclude", "state", "level", "phase", "layer", "input_dim"])])
    block[name] = altered(
        block.get(name, []), lambda old: _value(rng.choice([int, int, float, str, dict]), rng, old), rng
    )
    return name


def _blobs(net, rng):
    it, side = _layer(net, rng), rng.choice(["bottom", "bottom", "top"])
    it[side] = altered(it.get(side, []), lambda _: rng.choice(["x0", "x1", "y0", "y1", "z"]), rng)
    return f"{side} {it[side]}"


def _type(net, rng):
    _layer(net, rng)["type"] = [kind := rng.choice(list(OPERATORS))]
    return kind


def _another_layer(net, rng):
    """One that reads this one's result, so that the compiler has something to fuse."""
    text, _, kind = rng.choice(ORIGINALS)
    tops = _layer(net, rng).get("top", [])[:1]
    for it in parse(memoryview(text.encode())).get("layer", [])[:1]:
        net.setdefault("layer", []).append(
            it | {"name": ["next"], "bottom": tops * len(it.get("bottom", ())), "top": ["z"]}
        )
    return kind


_WEIGHTS = {_option: 14, _input_shape: 10, _anything: 3, _blobs: 3, _type: 3, _another_layer: 5}


def _changed_blob(array, rng):
    array = np.asarray(array if np.ndim(array) else [array], np.float32)
    sizes = altered(array.shape, lambda near: int64(rng, near) % 2**64, rng)
    shape = field(7, field(1, b"".join(map(varint, array.shape))))
    return rng.choice(
        [
            blob(with_odd_elements(array, rng)),
            blob(np.resize(array, altered(array.shape, lambda _: rng.randrange(4), rng)[:5])),
            field(7, field(1, b"".join(map(varint, sizes)))) + field(5, array.tobytes() * rng.randrange(2)),
            shape + field(8, with_odd_elements(array.astype(float) * 1e37, rng).tobytes()),
            shape + field(10, rng.randrange(4)) + field(12, array.astype(rng.choice("efd")).tobytes()),
            damaged(blob(array), rng),
        ]
    )


def _weights(text, weights, rng):
    """The files with a damaged caffemodel, which is now and then the one that is opened."""
    name, old = next(iter(weights)), rng.random() < 0.3
    if rng.random() < 0.5:
        data = damaged(caffemodel(weights, old), rng)
    else:
        data = caffemodel(weights | {name: altered(weights[name], lambda x: _changed_blob(x, rng), rng)}, old)
    return dict([("mutant.prototxt", text.encode()), ("mutant.caffemodel", data)][:: rng.choice([1, 1, -1])])


def mutated(original, rng):
    text, weights, kind = original
    if all(map(len, weights.values())) and rng.random() < 0.4:
        return Mutant(_weights(text, weights, rng), f"{kind}, weights")
    notes, net = [kind], parse(memoryview(text.encode()))
    if rng.random() < 0.08:
        data, notes = damaged(text.encode(), rng), [kind, "bytes"]
    else:
        for change in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=rng.choice([1, 1, 2, 3])):
            notes.append(f"{change.__name__[1:]} {change(net, rng)}")
        data = _text(net).encode()
    if rng.random() < 0.2:
        files = {"mutant.prototxt": data, "mutant.caffemodel": caffemodel(weights)}
        return Mutant(files, ", ".join(notes))
    return Mutant({"alone.prototxt": data}, ", ".join(notes), made_up_weights=True)

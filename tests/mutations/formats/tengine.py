"""Tmfiles: written anew with other parameters and tensors, or with their words and offsets overwritten."""

import os
from dataclasses import dataclass, replace

import numpy as np

from strop.formats.tengine.read import OPERATORS
from tests.formats.tengine.helpers import TYPES, Tensor, tmfile
from tests.formats.tengine.test_operators import CASES, CODES
from tests.mutations.mutants import REALS, Mutant, altered, damaged, int32, with_odd_elements

os.environ["STROP_MAX_MADE_UP"] = str(1 << 24)  # a sound network may ask for gigabytes

_DETECTOR = [np.zeros(shape, np.float32) for shape in ((1, 8), (1, 6), (1, 2, 8, 1))]
_BY_NAME = {"DetectionOutput": [([3, 4, 2, 0.5, 0.3], _DETECTOR, 1)]}
for _name, _parameters, _operands, _results in CASES:
    _BY_NAME.setdefault(_name, []).append((_parameters, _operands, len(_results) if isinstance(_results, list) else 1))
# An operator with dozens of cases has no more weight than one with six.
ORIGINALS = [(name, forms) for name, forms in _BY_NAME.items() for _ in forms[:6]]


@dataclass
class Draft:
    name: str
    parameters: list
    inputs: list
    outputs: list
    then: tuple = ()  # the name and the parameters of a second node


def _like(old, rng):
    match old:
        case list():
            return altered(old, lambda x: _like(x, rng), rng)
        case bytes():
            return bytes([rng.randrange(3)]) + old[1:]
        case float():
            return rng.choice(REALS)
    return int32(rng, old)


def _parameter(d, rng):
    if not d.parameters:
        return _shape(d, rng)
    at = rng.randrange(len(d.parameters))
    d.parameters[at] = _like(d.parameters[at], rng)
    return f"{at}: {d.parameters[at]}"


def _record(d, rng):
    d.parameters = altered(d.parameters, lambda old: _like(old, rng), rng)
    return d.parameters


def _shape(d, rng):
    x = rng.choice(d.inputs or d.outputs or [Tensor("")])
    if x.data is None:
        x.shape = altered(x.shape, lambda near: rng.choice([-1, 0, 1, int32(rng, near)]), rng)
    else:
        x.shape = altered(x.shape, lambda _: rng.randrange(5), rng)[:5]
        x.data = np.resize(x.data, x.shape) if rng.random() < 0.9 else x.data
    return f"{x.name} {x.shape}"


def _constant(d, rng):
    """An input becomes one, or one has other elements."""
    x = rng.choice(d.inputs or [Tensor("")])
    if x.data is None and all(0 <= size < 10 for size in x.shape) and len(x.shape) < 6:
        x.data = np.resize(np.arange(-3, 4), x.shape).astype(x.dtype)
    elif x.data is not None and x.data.size:
        x.data = with_odd_elements(x.data, rng)
    return x.name


def _retype(x, dtype, pairs=()):
    x.dtype, x.quantization = dtype, list(pairs)
    if x.data is not None:
        with np.errstate(all="ignore"):
            x.data = (x.data * (20 if pairs else 1)).astype(dtype)


def _type(d, rng):
    x = rng.choice([*d.inputs, *d.outputs] or [Tensor("")])
    count = rng.choice([0, 1, 1, 2, *(size % 9 for size in x.shape[:1])])
    pairs = [(rng.choice([0.1] * 20 + REALS), rng.choice([0, 0, 5, int32(rng)])) for _ in range(count)]
    _retype(x, rng.choice(TYPES), pairs)
    return f"{x.name} {x.dtype} {pairs[:2]}"


def _quantized(d, rng):
    """Throughout, as Tengine's tools do it."""
    dtype, zero = rng.choice([("int8", 0), ("uint8", 120)])
    for x in (*d.inputs, *d.outputs):
        count = x.shape[0] if x.data is not None and x.data.ndim > 1 and not zero else 1
        _retype(x, dtype, [(rng.choice([0.02, 0.05, 0.11]), zero) for _ in range(count)])
    if d.name in ("Convolution", "Deconvolution", "FullyConnected") and d.inputs[2:]:
        _retype(d.inputs[2], "int32")
    return dtype


def _operands(d, rng):
    if rng.random() < 0.3:
        d.outputs = [Tensor(f"y{i}") for i in range(rng.randrange(4))]
    else:
        d.inputs = altered(d.inputs, lambda _: rng.choice(d.inputs or [Tensor("x", (2,))]), rng)
    return [x.name for x in (*d.inputs, *d.outputs)]


def _operator(d, rng):
    d.name = rng.choice(list(OPERATORS))
    d.parameters = list(rng.choice(_BY_NAME[d.name])[0])
    return d.name


def _another_node(d, rng):
    """One that reads this one's result, so that the compiler has something to fuse."""
    name, forms = rng.choice([x for x in ORIGINALS if len(x[1][0][1]) == 1])
    d.then = name, rng.choice(forms)[0]
    return name


_WEIGHTS = {_parameter: 14, _shape: 10, _type: 5, _quantized: 4, _constant: 4, _operator: 3, _another_node: 3}
_WEIGHTS |= {_operands: 2, _record: 2}


def _written(d, weights):
    tensors = [*{id(x): x for x in d.inputs}.values(), *d.outputs]
    places = {id(x): index for index, x in enumerate(tensors)}
    nodes = [(CODES[d.name], d.parameters, *([places[id(x)] for x in side] for side in (d.inputs, d.outputs)))]
    if d.then and d.outputs:
        nodes.append((CODES[d.then[0]], d.then[1], [len(tensors) - 1], [len(tensors)]))
        tensors.append(replace(tensors[-1], name="z"))
    return tmfile(tensors, nodes, weights=weights)


def mutated(original, rng):
    name, forms = original
    parameters, operands, outputs = rng.choice(forms)
    inputs = [replace(x) if isinstance(x, Tensor) else Tensor(f"x{i}", x.shape) for i, x in enumerate(operands)]
    d, notes = Draft(name, list(parameters), inputs, [Tensor(f"y{i}") for i in range(outputs)]), [name]
    overwritten, weights = rng.random() < 0.3, rng.random() < 0.95
    count = rng.choice([0, 0, 1] if overwritten else [1, 1, 2, 3])
    for change in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=count):
        notes.append(f"{change.__name__[1:]} {change(d, rng)}")
    data = damaged(_written(d, weights), rng) if overwritten else _written(d, weights)
    fed = tuple(x for x in operands if not isinstance(x, Tensor))
    return Mutant({"mutant.tmfile": data}, ", ".join(notes + ["bytes"] * overwritten), fed, not weights)

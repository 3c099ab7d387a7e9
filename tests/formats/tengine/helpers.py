"""Writes small tmfiles, with garbage wherever real writers leave some."""

import struct
from dataclasses import dataclass, field

import numpy as np

import strop

GARBAGE = -1039747784
TYPES = ["float32", "float16", "int8", "uint8", "int32", "int16"]
CONST, INPUT = 4, 12


@dataclass
class Tensor:
    """A constant if it has `data`. `quantization` is a list of (scale, zero point)."""

    name: str
    shape: tuple = ()
    dtype: str = "float32"
    data: np.ndarray | None = None
    quantization: list = field(default_factory=list)


def constant(data, name="constant", quantization=()):
    return Tensor(name, data.shape, data.dtype.name, data, list(quantization))


class Writer:
    def __init__(self, weights):
        self.data, self.weights = bytearray(b"\2\0\0\0\0\0\x7f\x40\0\0\0\0"), weights

    def raw(self, content):
        at = len(self.data)
        self.data += content + b"\xcc" * (-len(content) % 4)
        return at

    def record(self, *items):
        """Integers, floats, bytes, and lists, which become vectors."""
        items = [self.record(len(x), *x) if isinstance(x, list) else x for x in items]
        return self.raw(
            b"".join(
                x if isinstance(x, bytes) else struct.pack("<f" if isinstance(x, float) else "<i", x) for x in items
            )
        )

    def string(self, text):
        return self.record(len(text.encode()) + 1, self.raw(text.encode() + b"\0")) if text else 0

    def node(self, code, parameters, inputs, outputs):
        ends = [self.record(len(x), *x) if x else 0 for x in (inputs, outputs)]
        operator = self.record(1, code, self.record(*parameters) if parameters else 0)
        return self.record(0, *ends, operator, self.string("it"), 0, 0)

    def tensor(self, x, buffers, is_input):
        buffer, kind = GARBAGE, 3 if is_input else 1
        if x.data is not None:
            buffer, kind = len(buffers), 2
            buffers.append(self.record(x.data.nbytes, self.raw(x.data.tobytes()) if self.weights else 0))
        pairs = [self.record(int(zero), float(scale), GARBAGE) for scale, zero in x.quantization]
        name = self.string(x.name)
        return self.record(0, buffer, list(x.shape) or 0, name, pairs or 0, GARBAGE, kind, TYPES.index(x.dtype))


def tmfile(tensors, nodes, *, weights=True, layout=0):
    """`nodes` are (code, parameters, inputs, outputs). Other tensors are inputs; the last node is the output."""
    writer, buffers = Writer(weights), []
    given = {i for node in nodes for i in node[3]}
    sources = [(INPUT if x.data is None else CONST, (), [], [i]) for i, x in enumerate(tensors) if i not in given]
    node_list = [writer.node(*node) for node in (*sources, *nodes)]
    tensor_list = [writer.tensor(x, buffers, i not in given) for i, x in enumerate(tensors)]
    inputs = [i for i, node in enumerate(sources) if node[0] == INPUT]
    subgraph = writer.record(0, layout, layout, inputs, [len(node_list) - 1], node_list, tensor_list, buffers, 0)
    writer.data[8:12] = struct.pack("<I", writer.record(2, 0, [subgraph], 0))
    return bytes(writer.data)


def one_node(code, parameters, operands, outputs=1, **options):
    """Operands are Tensors, or arrays that will be fed. `outputs` is their number, or a Tensor."""
    tensors = [x if isinstance(x, Tensor) else Tensor(f"x{i}", x.shape) for i, x in enumerate(operands)]
    tensors += [outputs] if isinstance(outputs, Tensor) else [Tensor(f"y{i}") for i in range(outputs)]
    indices = list(range(len(tensors)))
    return tmfile(tensors, [(code, parameters, indices[: len(operands)], indices[len(operands) :])], **options)


def run(model, inputs, backend="reference"):
    session = strop.Session(model, backend=backend, cache=False)
    return list(session.run({spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)}).values())

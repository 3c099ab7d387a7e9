"""Writes small IR files, of any version."""

from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

_TYPES = {"float32": "f32", "float16": "f16", "float64": "f64", "bool": "boolean", "bfloat16": "bf16"}
_RANDOM = np.random.default_rng(7)


def floats(*shape, low=-2.0, high=2.0):
    return _RANDOM.uniform(low, high, shape).astype(np.float32)


def ints(*shape, low=-9, high=9, dtype=np.int32):
    return _RANDOM.integers(low, high, shape).astype(dtype)


def bools(*shape):
    return _RANDOM.random(shape) < 0.5


def spelled(dtype):
    return _TYPES.get(dtype.name) or dtype.name.replace("uint", "u").replace("int", "i")


def _text(value):
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def child(parent, tag, attributes):
    return SubElement(parent, tag, {name: _text(value) for name, value in attributes.items()})


class Out(NamedTuple):
    layer: int
    port: int
    shape: tuple = ()


class Const(NamedTuple):
    """An array that is not to be an input. `type` and `shape` describe it if it is packed bytes."""

    array: np.ndarray
    type: str = ""
    shape: tuple | None = None


class Net:
    """Among the operands of a layer, an array becomes an input, and a number, a list or a Const a constant."""

    def __init__(self, version=11, *, inside=None):
        self.version, self.feeds = version, []
        self.data = bytearray(8) if inside is None else inside.data
        self.root = Element("net", name="test", version=str(version))
        self.layers, self.edges = SubElement(self.root, "layers"), SubElement(self.root, "edges")

    def store(self, array):
        self.data += array.tobytes()
        return {"offset": len(self.data) - array.nbytes, "size": array.nbytes}

    def input(self, array, shape=None, name=None):
        self.feeds.append(array)
        name, shapes = name or f"x{len(self.feeds)}", [array.shape]
        if self.version < 10:
            return self.add("Input", shapes=shapes, name=name, precision=precision_of(array))
        shape = array.shape if shape is None else shape
        return self.add(
            "Parameter",
            shapes=shapes,
            name=name,
            precision=precision_of(array),
            element_type=spelled(array.dtype),
            shape=shape,
        )

    def operand(self, x):
        if isinstance(x, Out | np.ndarray):
            return x if isinstance(x, Out) else self.input(x)
        if not isinstance(x, Const):
            array = np.asarray(x, np.int64 if x == [] else None)
            x = Const(array.astype(np.float32) if array.dtype == float else array)
        if self.version < 10:
            array = x.array.astype(np.int32) if x.array.dtype == np.int64 else x.array
            return self.add("Const", shapes=[array.shape], blobs={"custom": array}, precision=precision_of(array))
        shape, type_ = x.shape or x.array.shape, x.type or spelled(x.array.dtype)
        return self.add("Const", shapes=[shape], element_type=type_, shape=shape, **self.store(x.array))

    def add(self, operator, *operands, outputs=1, shapes=None, blobs=None, name=None, precision="FP32", **attributes):
        """`operator` is a type, or a type and an opset as in "MaxPool-8". Gives an Out, or a list of them."""
        sources, (type_, _, opset) = list(map(self.operand, operands)), operator.partition("-")
        index, shapes = len(self.layers), [()] * outputs if shapes is None else shapes
        own = {"version": f"opset{opset or 1}"} if self.version >= 10 else {"precision": precision}
        layer = child(self.layers, "layer", {"id": index, "name": name or f"n{index}", "type": type_, **own})
        child(layer, "data", attributes)
        results = [Out(index, len(sources) + i, tuple(shape)) for i, shape in enumerate(shapes)]
        for tag, first, ends in (("input", 0, sources), ("output", len(sources), results)):
            ports = SubElement(layer, tag)
            for port, end in enumerate(ends, first):
                element = child(ports, "port", {"id": port, "precision": precision})
                for size in end.shape:
                    SubElement(element, "dim").text = str(size)
        for port, source in enumerate(sources):
            ends = {"from-layer": source.layer, "from-port": source.port, "to-layer": index, "to-port": port}
            child(self.edges, "edge", ends)
        holder = SubElement(layer, "blobs") if blobs else None
        for tag, array in (blobs or {}).items():
            child(holder, tag, self.store(array))
        return results[0] if len(results) == 1 else results

    def result(self, *outs):
        """The ids of the new Result layers."""
        for out in outs:
            self.add("Result", out, outputs=0)
        return list(range(len(self.layers) - len(outs), len(self.layers)))

    def attach(self, body, inputs, outputs, back_edges=(), prefix=""):
        """Gives the last layer a body. The entries of its port map and its back edges are dictionaries."""
        layer = self.layers[-1]
        SubElement(layer, prefix + "body").extend(body.root)
        port_map, edges = SubElement(layer, prefix + "port_map"), SubElement(layer, "back_edges")
        for parent, tag, entries in (
            (port_map, "input", inputs),
            (port_map, "output", outputs),
            (edges, "edge", back_edges),
        ):
            for entry in entries:
                child(parent, tag, entry)

    @property
    def xml(self):
        return b'<?xml version="1.0"?>\n' + tostring(self.root).replace(b"><", b">\n<")

    def save(self, folder, stem="model"):
        (folder / f"{stem}.bin").write_bytes(self.data)
        (path := folder / f"{stem}.xml").write_bytes(self.xml)
        return path


def precision_of(array):
    return spelled(array.dtype).upper().replace("F", "FP").replace("BOOLEAN", "BOOL")


def single(operator, *operands, version=11, **attributes):
    """A network of one operator."""
    net = Net(version)
    outs = net.add(operator, *operands, **attributes)
    if version >= 10:
        net.result(*(outs if isinstance(outs, list) else [outs]))
    return net

"""IR files, modern and legacy. Most mutations leave the XML well-formed and its constants within the .bin file."""

import re
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from xml.etree.ElementTree import SubElement, fromstring, tostring

import numpy as np

import strop.formats.openvino.read as reader
from tests.formats.openvino import test_cases, test_legacy, test_operators, test_quantized
from tests.formats.openvino.nets import Const, floats, ints, precision_of, single, spelled
from tests.mutations.mutants import REALS, Mutant, altered, damaged, integer, with_odd_elements

_MODERN = [
    *(case.net for case in test_operators.CASES),
    *(test_quantized.convolution(*forms) for forms in test_quantized.CONVOLUTIONS * 2),
    *(test_quantized.compressed_product(*form) for form in test_quantized.COMPRESSIONS * 2),
    *(single("FakeQuantize", floats(2, 3, 2), -1.0, Const(floats(3, 1)), 0.0, 2.0, levels=n) for n in (2, 255, 256)),
    *(test_cases.accumulator(start) for start in (lambda net, x: [net.add("Abs", x)], lambda net, x: []) * 2),
    single("RandomUniform-8", [4], 0.0, 1.0, output_type="f32"),
]
_LEGACY = [
    *(test_legacy.network_of(*layer.values)[0] for layer in test_legacy.LAYERS),
    *[test_legacy.centred(ints(4, 6, 5, low=0, dtype=np.uint8)), test_legacy.remembering()] * 2,
    *[test_legacy.running_sum(floats(2, 5, 3))] * 4,
]
ORIGINALS = [(net.xml, bytes(net.data), tuple(net.feeds)) for net in (*_MODERN, *_LEGACY)]

_DTYPES = list(map(np.dtype, ["float32", "float16", "float64", "int64", "int32", "int8", "uint8", "uint64", "bool"]))
_SPELLINGS = {
    spell(x): x.dtype for x in (np.empty(0, t) for t in _DTYPES) for spell in (precision_of, lambda x: spelled(x.dtype))
}
_WORDS = ["", "x", "?", "...", "1..4", "true", "false", "u1", "i4", "nf4", "bf16", "f8e4m3", "string", "{0}%s\"'\n"]


def _known_attributes():
    """The values that each has in the originals, and the names that the reader asks for beside each type's own."""
    values, names = defaultdict(list), defaultdict(set)
    for layer in (layer for xml, _, _ in ORIGINALS for layer in fromstring(xml).iter("layer")):
        for name, value in layer.find("data").items():
            values[name].append(value)
    for type_, operator in (*reader.OPERATORS.items(), *reader.LEGACY.items()):
        source = Path(operator.lower.__code__.co_filename).read_text(encoding="utf-8")
        names[type_] |= set(re.findall(r'\b(?:n|link)\.\w+\("([\w.-]+)"', source))
    return values, {type_: sorted(found) for type_, found in names.items()}


_VALUES, _NAMES = _known_attributes()


class Draft:
    def __init__(self, original, rng):
        xml, data, feeds = original
        self.root, self.data, self.feeds, self.rng = fromstring(xml), bytearray(data), feeds, rng
        self.legacy = int(self.root.get("version")) < 10

    def pick(self, path, *types):
        found = [x for x in self.root.iterfind(path) if not types or x.get("type") in types]
        return self.rng.choice(found or [SubElement(deepcopy(self.root), "layer")])

    def operation(self):
        """A layer that computes, and the network that it is in."""
        networks = [x for x in self.root.iter() if x.find("layers") is not None and x.find("edges") is not None]
        pairs = [(layer, net) for net in networks for layer in net.iterfind("layers/layer")]
        plain = ("Parameter", "Input", "Const", "Result")
        return self.rng.choice([x for x in pairs if x[0].get("type") not in plain] or pairs or [(self.root,) * 2])

    def number(self, old):
        near = int(old) if re.fullmatch(r"-?\d+", str(old)) else 1
        return str(
            self.rng.choice(REALS)
            if self.rng.random() < (0.8 if "." in str(old) else 0.05)
            else integer(self.rng, near)
        )

    def value(self, name, old):
        if self.rng.random() < (0.7 if re.match("[a-zA-Z]", old) else 0.1):
            return self.rng.choice(self.rng.choice([_VALUES.get(name, _WORDS)] * 3 + [_WORDS]))
        return ",".join(altered(old.split(","), self.number, self.rng))


def _part(element, tag):
    return SubElement(element, tag) if (found := element.find(tag)) is None else found


def _set_shape(port, sizes):
    port[:] = []
    for size in sizes:
        SubElement(port, "dim").text = str(size)


def _attribute(d):
    layer, _ = d.operation()
    data = _part(layer, "data")
    name = d.rng.choice(d.rng.choice([data.keys(), _NAMES.get(layer.get("type"))]) or ["axis"])
    data.set(name, d.value(name, data.get(name) or d.rng.choice(_VALUES.get(name, ["1"]))))
    return f"{name}={data.get(name)}"


def _anything(d):
    """Ids, offsets, the entries of port maps, declared sizes."""
    element = d.pick(d.rng.choice([".//*", ".//port_map/*", ".//dim", ".//blobs/*", ".//data", ".//*[@offset]"]))
    element = element if element.attrib or element.tag == "dim" else d.pick(".//*")
    if not element.attrib:
        element.text = d.number(element.text)
    elif (name := d.rng.choice(element.keys())) and d.rng.random() < 0.3:
        del element.attrib[name]
    else:
        element.set(name, d.value(name, element.get(name)))
    return f"{element.tag} {element.attrib or element.text}"


def _element(d):
    parent = d.rng.choice([x for x in d.root.iter() if len(x)] or [d.root])
    parent[:] = altered(
        parent,
        lambda _: deepcopy(d.pick(".//*") if d.rng.random() < 0.2 or not len(parent) else d.rng.choice(parent)),
        d.rng,
    )
    return parent.tag


def _declare(d, layer, shape, dtype=None):
    """Legacy layers repeat the shape on the ports that they read it through."""
    port = _part(_part(layer, "output"), "port")
    _set_shape(port, shape)
    if not d.legacy:
        _part(layer, "data").set("shape", ",".join(map(str, shape)))
    elif d.rng.random() < 0.3:
        for edge in (edge for edge in d.root.iter("edge") if edge.get("from-layer") == layer.get("id")):
            for reader_ in (x for x in d.root.iter("layer") if x.get("id") == edge.get("to-layer")):
                for end in (x for x in reader_.iterfind("input/port") if x.get("id") == edge.get("to-port")):
                    _set_shape(end, shape)
    if dtype is not None:
        _part(layer, "data").set("element_type", spelled(dtype))
        layer.set("precision", precision_of(np.empty(0, dtype)))
        port.set("precision", layer.get("precision"))


def _shape_of(layer):
    return [dim.text for dim in layer.iterfind("output/port/dim")]


def _input_shape(d):
    layer = d.pick(".//layer", "Parameter", "Input")
    shape = altered(_shape_of(layer), lambda old: d.rng.choice(["-1", "-1", "0", "1", d.number(old)]), d.rng)
    _declare(d, layer, shape)
    return shape


def _input_type(d):
    dtype = d.rng.choice(_DTYPES)
    inputs = [x for x in d.root.iter("layer") if x.get("type") in ("Parameter", "Input")]
    for layer in d.rng.choice([inputs, [d.pick(".//layer", "Parameter", "Input")]]):
        _declare(d, layer, _shape_of(layer), dtype)
    return dtype


def _store(d, layer, array):
    layer.set("type", "Const")
    place = _part(_part(layer, "blobs"), "custom") if d.legacy else _part(layer, "data")
    place.attrib |= {"offset": str(len(d.data)), "size": str(array.nbytes)}
    d.data += array.tobytes()
    _declare(d, layer, array.shape, array.dtype)


def _constant(d):
    """Other elements, or another shape and type. Inputs become constants first, or else a constant an input."""
    for layer in d.root.iterfind("layers/layer"):
        if (
            (name := re.fullmatch(r"x(\d)", layer.get("name", "")))
            and int(name[1]) <= len(d.feeds)
            and d.rng.random() < 0.3
        ):
            _store(d, layer, d.feeds[int(name[1]) - 1])
    layer = d.pick(".//layer", "Const")
    try:
        place = layer.find(".//*[@offset]").attrib
        dtype = _SPELLINGS[place.get("element_type") or layer.get("precision")]
        array = np.frombuffer(bytes(d.data[int(place["offset"]) :][: int(place["size"])]), dtype)
        array = array.reshape([int(size) for size in _shape_of(layer)])
    except (AttributeError, KeyError, ValueError, TypeError):  # there is none, or it is packed or damaged
        return _input_shape(d)
    if (chance := d.rng.random()) < 0.1:
        layer.set("type", "Input" if d.legacy else "Parameter")
        return "to an input"
    if chance < 0.6 and array.size:
        array = with_odd_elements(array, d.rng)
    else:
        with np.errstate(all="ignore"):
            array = array.astype(d.rng.choice([dtype, dtype, d.rng.choice(_DTYPES)]))
        shape = altered(array.shape, lambda _: d.rng.randrange(4), d.rng)[:5]
        array = np.resize(array, shape if np.prod(shape) < 10_000 else array.shape)
    _store(d, layer, array)
    return f"{array.dtype}{list(array.shape)} {array.ravel()[:6]}"


def _operands(d):
    """Fewer, more or other ones, with the ports and the edges to match."""
    layer, net = d.operation()
    edges, ports = _part(net, "edges"), _part(layer, "input")
    sources = [
        (x.get("id", ""), port.get("id", ""))
        for x in net.iterfind("layers/layer")
        for port in x.iterfind("output/port")
    ]
    old = [edge for edge in edges if edge.get("to-layer") == layer.get("id")]
    new = altered(
        [(x.get("from-layer", ""), x.get("from-port", "")) for x in old],
        lambda _: d.rng.choice(sources or [("", "")]),
        d.rng,
    )
    edges[:], ports[:] = [edge for edge in edges if edge not in old], []
    for port, source in enumerate(new):
        SubElement(ports, "port", id=str(port))
        SubElement(
            edges,
            "edge",
            dict(
                zip(
                    ("from-layer", "from-port", "to-layer", "to-port"),
                    (*source, layer.get("id", ""), str(port)),
                    strict=True,
                )
            ),
        )
    return [source for source, _ in new]


def _operator(d):
    layer, _ = d.operation()
    layer.set("type", d.rng.choice(list(reader.LEGACY if d.legacy else reader.OPERATORS)))
    for name in _NAMES[layer.get("type")]:
        if name in _VALUES and name not in _part(layer, "data").attrib:
            _part(layer, "data").set(name, d.rng.choice(_VALUES[name]))
    return layer.get("type")


def _opset(d):
    d.operation()[0].set("version", version := f"opset{d.rng.randrange(18)}")
    return version


_WEIGHTS = {_attribute: 14, _constant: 14, _input_shape: 12, _anything: 7, _input_type: 5, _operands: 5}
_WEIGHTS |= {_operator: 4, _element: 3, _opset: 1}


def mutated(original, rng):
    d = Draft(original, rng)
    notes = [d.operation()[0].get("type") + " (legacy)" * d.legacy]
    if rng.random() < 0.06:
        xml, data = rng.choice([(damaged(original[0], rng), d.data), (original[0], damaged(original[1], rng))])
        return Mutant({"mutant.xml": xml, "mutant.bin": data}, f"{notes[0]}, bytes", d.feeds)
    for change in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=rng.choice([1, 1, 1, 2, 3])):
        notes.append(f"{change.__name__[1:]} {change(d)}")
    return Mutant({"mutant.xml": tostring(d.root), "mutant.bin": bytes(d.data)}, ", ".join(notes), d.feeds)

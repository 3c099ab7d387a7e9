"""From XML to layers that know what feeds them."""

import re
from dataclasses import replace
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from strop.errors import ModelError
from strop.files import limits
from strop.formats.openvino.read.model import Attributes, Body, Layer, Link, Network, Port, Source
from strop.formats.openvino.read.registry import usual_spelling
from strop.ir.dims import MAX_SIZE

_BODIES = {"body": "port_map", "then_body": "then_port_map", "else_body": "else_port_map"}
_NOT_DATA = {"input", "output", "blobs", "weights", "biases", "rt_info", "back_edges", *_BODIES, *_BODIES.values()}


def parse_xml(data: memoryview) -> Element:
    def check_doctype(name: str, system: str | None, public: str | None, has_declarations: bool) -> None:
        if system or has_declarations:  # attributes' defaults multiply as entities do
            raise ModelError("its DOCTYPE may declare XML entities, and strop expands none")

    limits.NODES.check(sum(1 for _ in re.finditer(rb"<layer\s", data)), "the number of layers")  # before the tree grows
    tree, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
    parser.CharacterDataHandler, parser.buffer_text = tree.data, True
    parser.StartDoctypeDeclHandler = check_doctype
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, ValueError, LookupError) as error:  # the last two are for unknown encodings
        raise ModelError(f"its XML is damaged: {error}") from None
    return tree.close()


def parse_network(element: Element, *, legacy: bool, depth: int = 0) -> Network:
    limits.NESTING.check(depth, "the nesting of loops and branches")
    layers: dict[str, Layer] = {}
    for child in element.iterfind("layers/layer"):
        try:
            layer = _layer(child, legacy, depth)
        except ModelError as error:
            raise ModelError(f"layer {child.get('id')} {child.get('name', '')!r}: {error}") from None
        if layers.setdefault(layer.id, layer) is not layer:
            raise ModelError(f"two layers have the id {layer.id}")
    fed = _edges(element, layers)
    parameters = {x.id: x for x in layers.values() if x.type in (("Input", "input") if legacy else ("Parameter",))}
    for layer in layers.values():
        for port in layer.inputs:
            if (key := f"{layer.id}:{port.id}") not in fed:
                if not legacy:
                    raise ModelError(f"{layer.title}: no edge leads to port {port.id}")
                name = layer.name + (f".{port.id}" if len(layer.inputs) > 1 else "")
                parameters[key] = Layer(key, name, "Input", 0, outputs=[port])
                fed[key] = Source(parameters[key])
            layer.sources.append(fed[key])
            fed[key].layer.read.add(fed[key].position)
    if faulty := next((x for x in parameters.values() if len(x.outputs) != 1 or x.inputs), None):
        raise ModelError(f"{faulty.title}: it must have one output and no input")
    if not legacy:
        return Network(list(layers.values()), parameters, _results(layers))
    # A port map may name any output. Those of a whole model are the ones that nothing reads.
    outputs = (Source(layer, i) for layer in layers.values() for i in range(len(layer.outputs)))
    results = [x for x in outputs if depth or (x.position not in x.layer.read and x.layer.type != "Const")]
    return Network(list(layers.values()), parameters, {f"{x.layer.id}:{x.port.id}": x for x in results})


def _results(layers: dict[str, Layer]) -> dict[str, Source]:
    results = [layer for layer in layers.values() if layer.type == "Result"]
    if faulty := next((layer for layer in results if len(layer.sources) != 1), None):
        raise ModelError(f"{faulty.title}: it must have one input")
    return {layer.id: layer.sources[0] for layer in results}


def _edges(element: Element, layers: dict[str, Layer]) -> dict[str, Source]:
    """What feeds each "layer:port"."""
    outputs = {f"{x.id}:{port.id}": Source(x, i) for x in layers.values() for i, port in enumerate(x.outputs)}
    inputs = {f"{x.id}:{port.id}" for x in layers.values() for port in x.inputs}
    fed: dict[str, Source] = {}
    for edge in element.iterfind("edges/edge"):
        start, end = (f"{edge.get(f'{side}-layer')}:{edge.get(f'{side}-port')}" for side in ("from", "to"))
        if start not in outputs or end not in inputs:
            raise ModelError(f"the edge from layer:port {start} to {end} names a port that does not exist")
        if fed.setdefault(end, outputs[start]) != outputs[start]:
            raise ModelError(f"two edges lead to layer:port {end}")
    return fed


def _layer(element: Element, legacy: bool, depth: int) -> Layer:
    own, opset = Attributes(element.attrib), re.fullmatch(r"opset([1-9]\d{0,8})", element.get("version", "opset1"))
    layer = Layer(own.text("id"), own.text("name", own.text("id")), own.text("type"), opset and int(opset[1]))
    precision = own.text("precision", "FP32" if legacy else "")
    layer.inputs = [_port(port, precision) for port in element.iterfind("input/port")]
    layer.outputs = [_port(port, precision) for port in element.iterfind("output/port")]
    for child in element:  # the oldest files have <convolution_data>, <fc_data> and so on
        if child.tag == "data" or (legacy and child.tag not in _NOT_DATA):
            layer.attributes.update(child.attrib)
            for name in ("axis", "offset") if (crops := child.findall("crop")) else ():
                layer.attributes[name] = ",".join(crop.get(name, "0") for crop in crops)
    if legacy:
        layer.opset = 0
        blobs = [*element.iterfind("weights"), *element.iterfind("biases"), *element.iterfind("blobs/*")]
        layer.blobs = {blob.tag: Attributes({"precision": precision, **blob.attrib}) for blob in blobs}
        if layer.type == "Const" and layer.outputs and "custom" in layer.blobs and not own.has("precision"):
            layer.blobs["custom"] = Attributes({"precision": layer.outputs[0].precision, **blobs[-1].attrib})
    elif layer.opset:
        layer.type = usual_spelling(layer.type)
    if "output_names" in element.attrib:
        layer.inputs = [replace(port, names=_names(element.attrib["output_names"])) for port in layer.inputs]
    for tag, port_map in _BODIES.items():
        if (body := element.find(tag)) is not None:
            layer.bodies[tag] = _body(element, layer, parse_network(body, legacy=legacy, depth=depth + 1), port_map)
    return layer


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text) if name)


def _port(element: Element, precision: str) -> Port:
    own, sizes = Attributes(element.attrib), [(dim.text or "").strip() for dim in element.iterfind("dim")]
    limits.RANK.check(len(sizes), f"the rank of port {own.text('id')}")
    shape = tuple(map(parse_size, sizes))
    return Port(own.text("id"), shape, element.get("precision", precision), _names(element.get("names", "")))


def parse_size(word: str) -> int:
    """−1 if it varies."""
    if word in ("?", "-1") or ".." in word:
        return -1
    if not word.isdecimal() or len(word) > 10 or int(word) > MAX_SIZE:
        raise ModelError(f"{word[:40]!r} is not a size")
    return int(word)


def _body(element: Element, layer: Layer, network: Network, port_map: str) -> Body:
    def key(entry: Element, layer_id: str, port_id: str, *, result: bool) -> str:
        """Legacy bodies have no Parameter and Result layers, so their port maps name ports."""
        found = entry.get(layer_id, "") + (f":{entry.get(port_id)}" if layer.opset == 0 else "")
        if found not in (network.results if result else network.parameters):
            raise ModelError(f"{found!r} is not among the {'results' if result else 'parameters'} of its body")
        return found

    def link(entry: Element, *, result: bool) -> Link:
        outer = Attributes(entry.attrib).integer("external_port_id", least=-1)
        if not result and outer >= 0:
            if str(outer) not in positions:
                raise ModelError(f"its port map names input port {outer}, which does not exist")
            outer = positions[str(outer)]
        return Link(entry.attrib, outer, key(entry, "internal_layer_id", "internal_port_id", result=result))

    positions = {port.id: position for position, port in enumerate(layer.inputs)}
    back_edges = {
        key(edge, "to-layer", "to-port", result=False): key(edge, "from-layer", "from-port", result=True)
        for edge in element.iterfind("back_edges/edge")
    }
    inputs = [link(entry, result=False) for entry in element.iterfind(f"{port_map}/input")]
    outputs = [link(entry, result=True) for entry in element.iterfind(f"{port_map}/output")]
    if len({x.inner for x in inputs}) < len(inputs) or len(back_edges) < len(element.findall("back_edges/edge")):
        raise ModelError("a parameter of its body is given twice")
    if len(given := [x.outer for x in outputs if x.outer >= 0]) < len(layer.outputs) or len(set(given)) < len(given):
        raise ModelError(f"its port map must give each of its {len(layer.outputs)} outputs once, but gives {given}")
    return Body(network, inputs, sorted(outputs, key=lambda x: x.outer), back_edges)

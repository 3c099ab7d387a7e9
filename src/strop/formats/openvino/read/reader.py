"""Reads a model: refuses what is missing, and declares inputs, outputs and metadata."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from strop.builder import GraphBuilder
from strop.builder.cases import NeedsInputs
from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.files.model_file import ModelFile
from strop.formats.common.registry import refuse_signature
from strop.formats.openvino.read.compression import mark_decompression
from strop.formats.openvino.read.legacy.means import without_mean
from strop.formats.openvino.read.model import Attributes, Layer, Network, Source
from strop.formats.openvino.read.parsing import parse_network, parse_size, parse_xml
from strop.formats.openvino.read.translation import Translation, missing
from strop.formats.openvino.read.weights import Weights, carried, element_type
from strop.ir.spec import Spec
from strop.ir.types import F32, DType, is_float

_VERSIONS = (*range(2, 8), 10, 11)
_LONGEST_PATH = 200  # of metadata, where each entry repeats its parent's


def read(file: ModelFile, b: GraphBuilder, signature: str | None = None) -> None:
    refuse_signature(signature, "OpenVINO")
    root = parse_xml(file.data)
    if root.tag.lower() != "net":
        raise ModelError(f"it is XML, but its root is <{root.tag}> and not the <net> of an OpenVINO model")
    if (version := Attributes(root.attrib).integer("version")) not in _VERSIONS:
        raise UnsupportedError(f"it is IR version {version}; strop reads versions 2 to 7, 10 and 11")
    network = parse_network(root, legacy=version < 10)
    if not network.results:
        raise ModelError("it has no outputs")
    if names := missing(network):
        raise UnsupportedError(f"it needs operators that strop does not have: {', '.join(sorted(names))}")
    mark_decompression(network)
    b.metadata.update(_metadata(root))
    translation = Translation(b, Weights(file, b), version)
    inputs, outputs = _inputs(b, network, version), _outputs(network, version)
    try:
        _require_ranks(b, inputs.values())
        given = {key: b.input(x.name, _shape(b, x), x.dtype) for key, x in inputs.items()}
        widened = {key: b.cast(x, carried(x.dtype)) for key, x in given.items()}
        arguments = without_mean(translation, root, network, widened) if version < 10 else widened
        results = translation.run(network, arguments, named=True)
    except NeedsInputs as error:
        error.outputs = tuple(outputs.values())
        raise
    for key, spec in outputs.items():
        narrow = is_float(results[key].dtype) and carried(spec.dtype) != spec.dtype
        b.output(spec.name, b.cast(results[key], spec.dtype) if narrow else results[key])


def _boundary_type(spelled: str, version: int) -> DType:
    """Before version 11 a file's 16-bit floats are only storage: its inputs and outputs are float32."""
    return element_type(spelled) if version > 10 else carried(element_type(spelled))


def _distinct(names: Iterable[str]) -> Iterator[str]:
    taken: set[str] = set()
    for index, name in enumerate(names):
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        yield name


def _name(source: Source, names: tuple[str, ...] = ()) -> str:
    """A tensor may have several names. The layer's own is preferred, and then the one that OpenVINO shows."""
    names = names or source.port.names
    return source.default_name if not names or source.default_name in names else min(names)


def _declared_shape(layer: Layer) -> tuple[int | str, ...] | None:
    data = Attributes(layer.attributes)
    if data.text("shape", "") == "...":
        return None
    limits.RANK.check(len(words := data.words("shape")), "its rank")
    sizes = map(parse_size, words) if "shape" in layer.attributes else layer.outputs[0].shape
    return tuple("?" if size < 0 else size for size in sizes)


def _inputs(b: GraphBuilder, network: Network, version: int) -> dict[str, Spec]:
    names = _distinct(_name(Source(layer)) for layer in network.parameters.values())
    specs = {}
    for (key, layer), name in zip(network.parameters.items(), names, strict=True):
        with b.at(layer.title):
            dtype = _boundary_type(layer.attributes.get("element_type", layer.outputs[0].precision), version)
            specs[key] = Spec(name, dtype, _declared_shape(layer))
    return specs


def _outputs(network: Network, version: int) -> dict[str, Spec]:
    stated = {layer.id: layer.inputs[0].names for layer in network.layers if layer.type == "Result" and layer.inputs}
    names = _distinct(_name(source, stated.get(key, ())) for key, source in network.results.items())
    specs = {}
    for (key, source), name in zip(network.results.items(), names, strict=True):
        unknown = source.port.precision.lower() in ("", "unspecified", "dynamic")
        specs[key] = Spec(name, F32 if unknown else _boundary_type(source.port.precision, version), None)
    return specs


def _require_ranks(b: GraphBuilder, inputs: Iterable[Spec]) -> None:
    inputs = tuple(inputs)
    if unranked := [spec.name for spec in inputs if spec.shape is None and b.given_rank(spec.name) is None]:
        error = NeedsInputs(f"give the shape of {unranked[0]!r}, which has no rank, or use a Session")
        error.inputs, error.metadata = inputs, b.metadata
        raise error


def _shape(b: GraphBuilder, spec: Spec) -> tuple[int | str, ...]:
    return spec.shape or ("?",) * (b.given_rank(spec.name) or 0)


def _metadata(root: Element) -> dict[str, str]:
    """The model's name, and the values under <rt_info> by their paths, such as "model_info/labels"."""
    found = {"graph_name": root.get("name", ""), "ir_version": root.get("version", "")}
    pending = [("", child) for child in reversed(root.findall("rt_info/*"))]
    while pending:
        prefix, element = pending.pop()
        path = prefix + element.get("name", element.tag)
        found[path] = element.get("value", "")
        pending += [(path + "/", child) for child in reversed(element) if len(path) < _LONGEST_PATH]
    return {key: value for key, value in found.items() if value}

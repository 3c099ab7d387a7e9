"""Finds Convert → Subtract → Multiply on stored integers, so that they are never expanded to floats on the way in."""

from strop.formats.openvino.read.known import DECOMPRESS, NEWEST_OPSET
from strop.formats.openvino.read.model import Layer, Network, Source

_SMALL_INTEGERS = ("u2", "u4", "i4", "u8", "i8")


def mark_decompression(network: Network) -> None:
    """Each such Multiply becomes one layer that reads the integers, the scale and the zero point, if there is one."""
    for layer in network.layers:
        for body in layer.bodies.values():
            mark_decompression(body.network)
        if not _is(layer, "Multiply", 2):
            continue
        for (steps, _), scale in (layer.sources, layer.sources[::-1]):
            converted, *zero = steps.sources if _is(steps, "Subtract", 2) else [Source(steps)]
            if _is(converted.layer, "Convert", 1) and _expands(converted.layer):
                layer.type, layer.sources = DECOMPRESS, [converted.layer.sources[0], scale, *zero]
                break


def _is(layer: Layer, type_: str, inputs: int) -> bool:
    """The layers that are merged are never lowered, so they may have nothing that the registry would refuse."""
    usual = layer.attributes.get("auto_broadcast", "").lower() != "pdpd"
    usual &= layer.attributes.keys() <= {"auto_broadcast", "destination_type"}
    return 1 <= (layer.opset or 0) <= NEWEST_OPSET and layer.type == type_ and len(layer.sources) == inputs and usual


def _expands(convert: Layer) -> bool:
    """Whether it makes floats of weights, or of what a FakeQuantize has rounded."""
    if convert.attributes.get("destination_type") not in ("f32", "f16", "bf16"):
        return False
    stored = convert.sources[0].layer
    if _is(stored, "Convert", 1) and stored.sources[0].layer.type == "FakeQuantize":
        return stored.attributes.get("destination_type") in _SMALL_INTEGERS
    return stored.type == "Const" and stored.attributes.get("element_type") in _SMALL_INTEGERS

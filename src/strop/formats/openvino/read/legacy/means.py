"""A legacy file may say what to take from each channel of its input before the first layer."""

from xml.etree.ElementTree import Element

from strop.errors import ModelError
from strop.formats.openvino.read.model import Attributes, Network
from strop.formats.openvino.read.translation import Translation
from strop.ir.graph import Value
from strop.ir.types import F32


def without_mean(
    translation: Translation, root: Element, network: Network, inputs: dict[str, Value]
) -> dict[str, Value]:
    b, inputs = translation.b, dict(inputs)
    for element in root.iterfind("pre-process"):
        with b.at("<pre-process>"):
            name = element.get("reference-layer-name", "").strip()
            key = next((key for key, layer in network.parameters.items() if name in ("", layer.name)), None)
            if key is None:
                raise ModelError(f"there is no input {name!r}")
            channels = sorted(element.iterfind("channel"), key=lambda x: Attributes(x.attrib).integer("id", 0))
            means = [Attributes(mean.attrib) for channel in channels for mean in channel.iterfind("mean")]
            if means:
                precision = element.get("mean-precision", "FP32")
                planes = [_plane(translation, mean, precision, inputs[key]) for mean in means]
                inputs[key] = b.cast(inputs[key], F32) - b.stack(planes)
    return inputs


def _plane(translation: Translation, mean: Attributes, precision: str, x: Value) -> Value:
    """One number, or a picture in the .bin file."""
    b = translation.b
    if mean.has("value"):
        return b.full([1] * (x.rank - 2), mean.real("value"))
    return b.reshape(b.constant(translation.weights.array(mean, precision), F32), x.shape[2:])

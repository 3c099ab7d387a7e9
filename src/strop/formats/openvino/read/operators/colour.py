"""Camera frames to pictures, as OpenVINO's preprocessing builds them into a model."""

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import F32, is_float


@operator("NV12toRGB", "NV12toBGR", "I420toRGB", "I420toBGR", ranks="4 4 4")
def from_yuv(b: GraphBuilder, n: Node, luma: Value, *chroma: Value) -> Value:
    """ITU-R BT.601, with U and V at half the resolution. A single input has them in the rows below Y."""
    batch, rows, width, _ = luma.shape
    height = rows if chroma else rows * 2 // 3
    n.expect(luma, [batch, rows, width, 1], "the first plane")
    if len(chroma) not in (0, 1 if n.type.startswith("NV12") else 2):
        raise ModelError(f"it cannot take {1 + len(chroma)} inputs")
    if chroma:
        pairs = n.expect(b.concat(chroma, -1), [batch, height // 2, width // 2, 2], "U and V")
    elif n.type.startswith("NV12"):
        pairs = b.reshape(luma[:, height:], [batch, height // 2, width // 2, 2])
    else:
        pairs = b.move_axis(b.reshape(luma[:, height:], [batch, 2, height // 2, width // 2]), 1, -1)
    spread = b.expand(pairs[:, :, None, :, None], [batch, height // 2, 2, width // 2, 2, 2])
    u, v = b.split(b.cast(b.reshape(spread, [batch, height, width, 2]), F32) - 128, 2, -1)
    y = (b.cast(b.narrow(luma, 1, 0, height), F32) - 16) * 1.164
    channels = [y + v * 1.596, y - u * 0.391 - v * 0.813, y + u * 2.018]
    picture = b.clip(b.concat(channels if n.type.endswith("RGB") else channels[::-1], -1), 0, 255)
    return b.cast(picture if is_float(luma.dtype) else picture + 0.5, luma.dtype)

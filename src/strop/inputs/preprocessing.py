"""From a picture to a model's input. Every command that takes pictures goes through here."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.errors import InputError
from strop.inputs.images import Fit, fitted, open_image
from strop.inputs.sources import Source
from strop.ir.spec import Spec
from strop.ir.types import F32, I8, Array, integer_range, is_float, is_integer

Layout = Literal["nchw", "nhwc"]
ChannelOrder = Literal["rgb", "bgr"]

# The ways to hold a picture, by rank. Of those that fit, one with three channels wins.
_AXES = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC", "NHW"), 2: ("HW",)}


@dataclass(frozen=True)
class Preprocessing:
    """An input is (pixel − mean) × scale, for pixels from 0 to 255, with one mean and scale or one for each channel.

    If neither is given, a float input gets 0 to 1, and an 8-bit one gets the whole range of its type.
    """

    fit: Fit = "stretch"
    mean: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    channel_order: ChannelOrder = "rgb"
    layout: Layout | None = None

    def apply(self, path: Source, spec: Spec) -> tuple[Array, str]:
        """The input, and what was done to make it, in words."""
        axes = self._axes(path, spec)
        sizes = dict(zip(axes, spec.shape or (), strict=True))
        channels = size if isinstance(size := sizes.get("C", 1), int) else 3
        image = open_image(path, channels)
        width, height = _size(sizes["W"], sizes["H"], *image.size)
        pixels = np.asarray(fitted(image, (width, height), self.fit), F32).reshape(height, width, channels)
        colours = "grey" if channels == 1 else self.channel_order.upper() + "A" * (channels == 4)
        if colours.startswith("BGR"):
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
        values, formula = self._values(pixels, spec)

        copies = size if isinstance(size := sizes.get("N", 1), int) else 1
        batch = np.broadcast_to(values, (copies, *values.shape))
        order = ["NHWC".index(axis) for axis in axes] + [at for at, axis in enumerate("NHWC") if axis not in axes]
        array = batch.transpose(order).reshape([batch.shape[at] for at in order[: len(axes)]])
        resized = "" if image.size == (width, height) else f", {self.fit} to {width}x{height}"
        if isinstance(sizes["W"], str) or isinstance(sizes["H"], str):
            resized += " (--shape picks another size)"  # many such models take only multiples of their stride
        steps = [f"{image.width}x{image.height}{resized}", colours, axes, formula]
        return np.ascontiguousarray(array), ", ".join(steps + [f"repeated {copies} times"] * (copies > 1))

    def _axes(self, path: Source, spec: Spec) -> str:
        shape = spec.shape or ()
        options = [axes for axes in _AXES.get(len(shape), ()) if self._suits(dict(zip(axes, shape, strict=True)))]
        if self.layout:
            options = [axes for axes in options if "C" not in axes or axes.endswith(self.layout[1:].upper())]
        for wanted in ((3,), (1, 4)):
            if best := [axes for axes in options if (shape[axes.index("C")] if "C" in axes else 1) in wanted]:
                options = best
                break
        if not options or not (is_float(spec.dtype) or is_integer(spec.dtype)):
            raise InputError(f"{path}: the input {spec} does not take a picture; give it a .npy file")
        if len(options) > 1 and options != ["CHW", "NHW"]:  # those two are the same
            raise InputError(f"the channels of {spec} could be first or last: give --layout nchw or --layout nhwc")
        return options[0]

    @staticmethod
    def _suits(sizes: dict[str, int | str]) -> bool:
        if len(sizes) == 2 and not all(isinstance(size, int) for size in sizes.values()):
            return False  # rows of features, or tokens
        channels = sizes.get("C", 1)
        return (isinstance(channels, str) or channels in (1, 3, 4)) and not {0, 1} & {sizes["H"], sizes["W"]}

    def _values(self, pixels: Array, spec: Spec) -> tuple[Array, str]:
        mean, scale = self.mean or (0.0,), self.scale or (1.0,)
        if self.mean is None and self.scale is None:
            if is_integer(spec.dtype) and (spec.dtype.itemsize == 1 or not spec.quantization):
                shift = 128 * (spec.dtype == I8)
                return (pixels - shift).astype(spec.dtype), f"pixel{' - 128' * bool(shift)} as {spec.dtype.name}"
            scale = (1 / 255,)
        for name, numbers in (("mean", mean), ("scale", scale)):
            if len(numbers) not in (1, pixels.shape[-1]):
                raise InputError(
                    f"{len(numbers)} values of {name} do not suit the {pixels.shape[-1]} channels of {spec}"
                )
        real = (pixels - np.array(mean, F32)) * np.array(scale, F32)
        formula = f"(pixel - {_shown(mean)}) * {_shown(scale)}"
        if spec.quantization:
            return spec.quantize(real), f"{formula}, quantized to {spec.dtype.name}"
        if is_integer(spec.dtype):
            real = np.clip(np.rint(real), *integer_range(spec.dtype))
        return real.astype(spec.dtype), f"{formula} as {spec.dtype.name}"


def _size(width: int | str, height: int | str, own_width: int, own_height: int) -> tuple[int, int]:
    """A size that the model leaves open follows the picture."""
    if isinstance(width, int):
        return width, height if isinstance(height, int) else max(round(own_height * width / own_width), 1)
    if isinstance(height, int):
        return max(round(own_width * height / own_height), 1), height
    return (min(own_width, own_height),) * 2 if width == height else (own_width, own_height)


def _shown(numbers: tuple[float, ...]) -> str:
    texts = [f"1/{1 / x:.6g}" if 0 < x < 0.1 else f"{x:.6g}" for x in numbers]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"

"""From a recording to a model's input."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from strop.errors import InputError
from strop.inputs.sounds import RATES, Recording, resampled
from strop.inputs.sources import Source
from strop.ir.spec import Spec
from strop.ir.types import Array, integer_range, is_float, is_integer

_RATE_NAME = re.compile(r"(?i)sr|(sampl(e|ing)[_ ]?)?rate")
_MOST_CHANNELS = 8
_FEATURES = "If it takes features, such as a spectrum, give it those in a .npy file"


def rate_input(specs: Sequence[Spec]) -> Spec | None:
    """The input, if any, by which a model is told the sample rate."""
    return next((x for x in specs if _RATE_NAME.fullmatch(x.name) and x.shape in ((), (1,))), None)


def stated_rate(metadata: Mapping[str, str]) -> int | None:
    rates = (int(x) for key, x in metadata.items() if _RATE_NAME.fullmatch(key) and re.fullmatch(r"\d{1,7}", x))
    return next((rate for rate in rates if rate in RATES), None)


@dataclass(frozen=True)
class Waveform:
    """How a model takes sound: at `rate` if that is known; whole, or in windows that lie `hop` samples apart."""

    rate: int | None = None
    window: int | None = None
    hop: int | None = None

    def apply(self, path: Source, recording: Recording, spec: Spec) -> tuple[Array, str]:
        """The input, or one for each window along a new first axis; and what was done to make it, in words."""
        time_axis, channel_axis = _axes(path, spec)
        shape, (samples, rate) = spec.shape or (), (recording.samples, recording.rate)
        steps = [f"{len(samples) / rate:.4g} s at {rate} Hz"]
        if self.rate is None:
            steps[0] += " (if the model expects another rate, give --sample-rate)"
        elif self.rate != rate:
            samples = resampled(samples, rate, self.rate)
            steps.append(f"resampled to {self.rate} Hz")
        samples = _with_channels(path, samples, 1 if channel_axis is None else shape[channel_axis], steps)
        pieces = self._cut(path, samples, spec, shape[time_axis], steps)

        sizes = [1] * len(shape)
        sizes[time_axis] = pieces.shape[1]
        if channel_axis is not None:
            sizes[channel_axis] = pieces.shape[2]
            pieces = pieces.swapaxes(1, 2) if channel_axis < time_axis else pieces
        array = _stored(pieces.reshape([-1, *sizes] if self.window else sizes), spec, steps)
        return array, ", ".join(steps)

    def _cut(self, path: Source, samples: Array, spec: Spec, size: int | str, steps: list[str]) -> Array:
        """[pieces, time, channels]. Windows start as a stream does: the first has silence for what came before."""
        length = self.window or (size if isinstance(size, int) else len(samples))
        if isinstance(size, int) and length != size:
            raise InputError(f"the input {spec} takes {size} samples, so --window cannot be {length}")
        if not self.window and len(samples) > length:
            raise InputError(
                f"{path}: it has {len(samples):,} samples, and the input {spec} takes {length:,}."
                f" {_FEATURES}. If it takes samples in pieces, use `strop run --window {length}`"
            )
        hop = self.hop or length
        after = -len(samples) % hop
        steps += [f"{after:,} samples of silence added"] * bool(after)
        padded = np.pad(samples, ((length - hop, after), (0, 0)))
        pieces = np.lib.stride_tricks.sliding_window_view(padded, length, axis=0)[::hop].swapaxes(1, 2)
        steps += [f"{len(pieces):,} windows of {length}, {hop} apart"] * bool(self.window)
        return pieces


def _axes(path: Source, spec: Spec) -> tuple[int, int | None]:
    """Time is the last axis that can be long. Channels are on the last of the others, unless that is the batch."""
    shape = spec.shape or ()
    long = [axis for axis, size in enumerate(shape) if isinstance(size, str) or size > _MOST_CHANNELS]
    others = [axis for axis in range(len(shape)) if axis not in long[-1:]]
    channels = others.pop() if others and (others[-1] or isinstance(shape[0], int)) else None
    suits = long and len(shape) <= 3 and (is_float(spec.dtype) or (is_integer(spec.dtype) and spec.dtype.itemsize <= 4))
    if (
        not suits
        or any(isinstance(shape[x], int) for x in long[:-1])
        or any(shape[x] != 1 for x in {*others} - {*long})
    ):
        raise InputError(f"{path}: the input {spec} does not take samples of sound. {_FEATURES}")
    return long[-1], channels


def _with_channels(path: Source, samples: Array, wanted: int | str, steps: list[str]) -> Array:
    own = samples.shape[1]
    if isinstance(wanted, str) or wanted == own:
        return samples
    if wanted == 1:
        steps.append(f"{own} channels averaged")
        return np.asarray(samples.mean(axis=1, keepdims=True))
    if own == 1:
        steps.append(f"copied to {wanted} channels")
        return samples.repeat(wanted, axis=1)
    raise InputError(f"{path}: it has {own} channels, and the model takes {wanted}")


def _stored(samples: Array, spec: Spec, steps: list[str]) -> Array:
    if spec.quantization:
        steps.append(f"-1 to 1, quantized to {spec.dtype.name}")
        return spec.quantize(samples)
    if is_float(spec.dtype):
        steps.append(f"-1 to 1 as {spec.dtype.name}")
        return samples.astype(spec.dtype, order="C")
    low, high = integer_range(spec.dtype)
    half = (high - low + 1) // 2
    steps.append(f"{low} to {high} as {spec.dtype.name}")
    return np.ascontiguousarray(np.clip(np.rint(samples * half) + low + half, low, high), spec.dtype)

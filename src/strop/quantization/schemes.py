"""The schemes and the options of a quantization. The command line reads this, so it imports little."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, TypeAlias, get_args

from strop.errors import InputError
from strop.ir.types import I8, I16, U8, Array, DType

Scheme: TypeAlias = Literal["int8", "uint8", "int16", "dynamic", "weights-int8", "weights-int4"]
Calibration: TypeAlias = Literal["minmax", "percentile", "kl", "mse"]
Metric: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], float]
Precision: TypeAlias = Literal[Scheme, "float"]

DEFAULT_PERCENTILE, DEFAULT_BLOCK_SIZE, DEFAULT_BITS = 99.999, 32, 5.0
_ACTIVATIONS: dict[Scheme, DType] = {"int8": I8, "uint8": U8, "int16": I16}


def require_one_of(name: str, given: object, literal: object) -> None:
    if given not in (allowed := get_args(literal)):
        raise InputError(f"{name} must be one of {', '.join(allowed)}, got {given!r}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """As `strop.quantize` describes them."""

    scheme: Scheme
    calibration: Calibration
    percentile: float
    per_channel: bool
    bias_correction: bool
    equalize: bool
    compensate: bool
    block_size: int
    bits: float
    integer_io: bool
    exclude: tuple[str, ...]
    max_error: float | None
    metric: Metric | None

    def __post_init__(self) -> None:
        require_one_of("scheme", self.scheme, Scheme)
        require_one_of("calibration", self.calibration, Calibration)
        if not (isinstance(self.percentile, Real) and 50 < self.percentile <= 100):
            raise InputError(f"percentile must be above 50 and at most 100, got {self.percentile!r}")
        if not isinstance(self.block_size, Integral) or self.block_size not in (32, 64, 128, 256):
            raise InputError(f"block_size must be 32, 64, 128 or 256, got {self.block_size!r}")
        if not (isinstance(self.bits, Real) and 4 <= self.bits <= 8.5):
            raise InputError(f"bits must be a number from 4 to 8.5, got {self.bits!r}")
        if self.scheme != "weights-int4" and (self.block_size, self.bits) != (DEFAULT_BLOCK_SIZE, DEFAULT_BITS):
            raise InputError(f"block_size and bits are for the scheme weights-int4, not {self.scheme}")
        if self.max_error is not None and not (isinstance(self.max_error, Real) and 0 <= self.max_error < math.inf):
            raise InputError(f"the largest error must be a number that is not negative, got {self.max_error!r}")
        if self.metric is not None and not (callable(self.metric) and self.max_error is not None):
            raise InputError("metric must be a function of the expected and the actual outputs, and needs max_error")
        if self.integer_io and self.activations is None:
            raise InputError(f"integer inputs and outputs need int8, uint8 or int16, not the scheme {self.scheme}")
        if not all(isinstance(name, str) for name in self.exclude):
            raise InputError(f"exclude takes names, got {self.exclude!r}")

    @property
    def activations(self) -> DType | None:
        """Their type, in the schemes that calibrate ranges."""
        return _ACTIVATIONS.get(self.scheme)

    @property
    def compensates(self) -> bool:
        """For weights of 8 bits with a scale for each channel, or one for all."""
        return self.compensate and self.scheme != "weights-int4"

    @property
    def equalizes(self) -> bool:
        return self.equalize and (self.activations is not None or (self.scheme == "dynamic" and self.per_channel))

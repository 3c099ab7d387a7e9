"""The optimizers, as nodes of the step's graph. Their formulas and their defaults are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Real

from strop.builder import GraphBuilder
from strop.errors import InputError
from strop.ir.graph import Value
from strop.passes.gradients.engine import tolerant

_ADAM = {"betas": (0.9, 0.999), "epsilon": 1e-8}
_DEFAULTS: dict[str, dict[str, object]] = {
    "sgd": {"momentum": 0.0, "weight_decay": 0.0},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "adamw": {**_ADAM, "weight_decay": 0.01},
}


def checked_number(number: object, name: str, below: float = math.inf) -> float:
    if not isinstance(number, Real) or not 0 <= float(number) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise InputError(f"{name} must be a number that is not negative, and {limit}, got {number!r}")
    return float(number)


@dataclass(frozen=True)
class Optimizer:
    name: str
    weight_decay: float
    momentum: float = 0.0
    betas: tuple[float, ...] = ()
    epsilon: float = 0.0
    rate_factors: Mapping[str, float] = field(default_factory=dict)  # for the parameters that have one

    @staticmethod
    def of(name: str, **given: object) -> Optimizer:
        """A setting that is None has its default."""
        if not isinstance(name, str) or name not in _DEFAULTS:
            raise InputError(f"the optimizer must be {', '.join(map(repr, _DEFAULTS))}, got {name!r}")
        settings = _DEFAULTS[name] | {key: value for key, value in given.items() if value is not None}
        if foreign := settings.keys() - _DEFAULTS[name].keys():
            raise InputError(f"{name} has no {min(foreign)}")
        betas = settings.pop("betas", ())
        if not isinstance(betas, Sequence) or (name != "sgd" and len(betas) != 2):
            raise InputError(f"betas must be two numbers, got {betas!r}")
        numbers = {key: checked_number(value, key) for key, value in settings.items()}
        return Optimizer(
            name, betas=tuple(checked_number(beta, "a beta", 1) for beta in betas), rate_factors={}, **numbers
        )

    def with_rate_factors(self, by_pattern: Mapping[str, float], parameters: Sequence[str]) -> Optimizer:
        """Of several patterns that match a parameter, the last counts."""
        factors: dict[str, float] = {}
        for pattern, factor in by_pattern.items():
            if not (names := [name for name in parameters if name == pattern or fnmatchcase(name, pattern)]):
                raise InputError(f"the rate factor for {pattern!r} matches no parameter that is trained")
            factors |= dict.fromkeys(names, checked_number(factor, "a rate factor"))
        return replace(self, rate_factors=factors)

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of what it keeps for each parameter. They start as zeros."""
        if self.name == "sgd":
            return ("momentum_buffer",) if self.momentum else ()
        return "exp_avg", "exp_avg_sq"

    def next_moments(self, parameter: Value, gradient: Value, moments: Sequence[Value]) -> list[Value]:
        gradient = self._decayed(parameter, gradient)
        if self.name == "sgd":
            return [buffer * self.momentum + gradient for buffer in moments]
        (mean, square), (first, second) = moments, self.betas
        return [mean + (gradient - mean) * (1 - first), square * second + gradient * gradient * (1 - second)]

    def next_parameter(
        self, b: GraphBuilder, parameter: Value, gradient: Value, moments: Sequence[Value], rate: Value, step: Value
    ) -> Value:
        """From the new moments. `step` counts from 1."""
        rate, step = b.cast(rate, parameter.dtype), b.cast(step, parameter.dtype)
        if self.name == "sgd":
            return parameter - (moments[0] if moments else self._decayed(parameter, gradient)) * rate
        # 1 − beta to the power of the step, without the cancellation.
        first, second = (-b.map("expm1", step * (math.log(beta) if beta else -math.inf)) for beta in self.betas)
        spread = tolerant(b, "sqrt", moments[1]) * (1 / b.map("sqrt", second)) + self.epsilon
        if self.name == "adamw" and self.weight_decay:
            parameter = parameter * (1 - rate * self.weight_decay)
        return parameter - tolerant(b, "div", moments[0], spread) * (rate / first)

    def _decayed(self, parameter: Value, gradient: Value) -> Value:
        return gradient + parameter * self.weight_decay if self.weight_decay and self.name != "adamw" else gradient

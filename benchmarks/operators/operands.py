"""Inputs of cases. Their elements are drawn only when a case is run, since all of them would fill the memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Operand:
    """A random input of a model, or with `constant` one of its weights."""

    shape: tuple[int, ...]
    dtype: str
    draw: Callable[[np.random.Generator], np.ndarray]
    constant: bool = False
    quantization: tuple[float, int] | None = None  # in TFLite, the scale and the zero point

    def array(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(self.draw(rng)).astype(self.dtype).reshape(self.shape)

    def __str__(self) -> str:
        return f"{'' if self.dtype == 'float32' else self.dtype}{list(self.shape)}".replace(" ", "")


def real(*shape: int, scale: float = 1, dtype: str = "float32") -> Operand:
    return Operand(shape, dtype, lambda rng: rng.standard_normal(shape, "float32") * scale)


def between(low: float, high: float, *shape: int, dtype: str = "float32") -> Operand:
    return Operand(shape, dtype, lambda rng: rng.uniform(low, high, shape))


def whole(low: int, high: int, *shape: int, dtype: str = "int64") -> Operand:
    """From `low` to `high` − 1."""
    return Operand(shape, dtype, lambda rng: rng.integers(low, high, shape))


def distinct(high: int, *shape: int, dtype: str = "int64") -> Operand:
    return Operand(shape, dtype, lambda rng: rng.choice(high, shape, replace=False))


def flags(*shape: int, share: float = 0.5) -> Operand:
    return Operand(shape, "bool", lambda rng: rng.random(shape) < share)


def words(vocabulary: int, *shape: int) -> Operand:
    return Operand(shape, "object", lambda rng: np.char.add("word", rng.integers(0, vocabulary, shape).astype(str)))


def given(data: object, dtype: str) -> Operand:
    return Operand(np.shape(data), dtype, lambda rng: np.asarray(data, dtype))


def boxes(*shape: int) -> Operand:
    """Two corners of boxes in an image of about 640 × 640 pixels."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        low = rng.uniform(0, 560, (*shape, 2))
        return np.concatenate([low, low + rng.uniform(20, 80, low.shape)], -1)

    return Operand((*shape, 4), "float32", draw)


def scores(*shape: int, share: float) -> Operand:
    """As a detector gives them: all are near zero, but for a `share` above 0.3. Those have no ties."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        found = rng.uniform(0, 0.01, shape)
        count = round(found.size * share)
        found.flat[rng.choice(found.size, count, replace=False)] = np.linspace(0.31, 0.99, count)
        return found

    return Operand(shape, "float32", draw)


def fixed(operand: Operand) -> Operand:
    return replace(operand, constant=True)


def weights(*shape: int, scale: float = 0.05) -> Operand:
    return fixed(real(*shape, scale=scale))

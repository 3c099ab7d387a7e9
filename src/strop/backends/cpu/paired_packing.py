"""*Pack*: the weights of a paired product, which `pairing.py` explains.

x + w keeps the digits of both only if they are about as large. So the weights' rows and columns are scaled to one size
here, and each row of activations as it arrives. All scales are powers of two, and round nothing. An input's scale also
has a random sign, so that the terms x₁x₂ cancel each other even after a ReLU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from strop.ir.records import record
from strop.ir.types import F32, F64, I16, I32, U8, Array, DType
from strop.schedule.buffers import Buffer
from strop.schedule.constants import narrowed

LANES, WIDTH = 8, 16  # columns in a vector, and in a panel
_PIECE = 1 << 16  # elements that are worked on at a time, in the cache


@record
class Terms:
    """How the shared axis is cut. A *word* is four bytes: one float, or two 16-bit integers.

    A *group* is a vector of words, a vector of their partners and, for floats, two vectors that are multiplied
    directly: with more pairs, the adders would be the limit. The words after the last whole group have no partners.
    """

    sums: DType

    @property
    def operand(self) -> DType:
        return F32 if self.sums == F32 else I16

    @property
    def per_word(self) -> int:
        return 4 // self.operand.itemsize

    @property
    def vectors(self) -> int:
        """In a group."""
        return 4 if self.sums == F32 else 2

    @property
    def group(self) -> int:
        """In words."""
        return self.vectors * LANES


@record
class PairedFormat:
    """For each of `matrices` × `groups`: the inputs' scales, the panels, each column's Σ w₁w₂, and the columns' scales.

    A panel is [words, WIDTH] of words in the type `stored`, in the order of use: the first word of each of a group's
    vectors, then the second, and so on. Integers have no scales.
    """

    terms: Terms
    stored: DType
    matrices: int
    depth: int
    groups: int
    columns: int

    dtype = U8

    @property
    def words(self) -> int:
        return -(-self.depth // self.terms.per_word)

    @property
    def panels(self) -> int:
        return -(-self.columns // WIDTH)

    @property
    def word_bytes(self) -> int:
        """Of one word of each column of a panel."""
        return WIDTH * self.terms.per_word * self.stored.itemsize

    @property
    def panels_start(self) -> int:
        return -(-self.depth // WIDTH) * WIDTH * 4 if self.terms.sums == F32 else 0

    @property
    def corrections_start(self) -> int:
        return self.panels_start + self.panels * self.words * self.word_bytes

    @property
    def matrix_bytes(self) -> int:
        return self.corrections_start + self.panels * WIDTH * (8 if self.terms.sums == F32 else 4)

    @property
    def size(self) -> int:
        return self.matrices * self.groups * self.matrix_bytes

    def pieces(self, buffer: Buffer) -> Iterator[Array]:
        assert buffer.data is not None
        weights = buffer.data.reshape(self.matrices, self.depth, self.groups, self.columns)
        for matrix, group in np.ndindex(self.matrices, self.groups):
            pack = self._floats if self.terms.sums == F32 else self._integers
            yield from (piece.reshape(-1).view(U8) for piece in pack(weights[matrix, :, group]))

    def _strips(self, matrix: Array, dtype: DType) -> Iterator[Array]:
        """Copies of a few whole panels at a time, filled up with zeros."""
        step = max(_PIECE // self.depth // WIDTH, 1) * WIDTH
        for start in range(0, self.columns, step):
            part = matrix[:, start : start + step]
            strip = np.zeros((self.words * self.terms.per_word, part.shape[1] + -part.shape[1] % WIDTH), dtype)
            strip[: self.depth, : part.shape[1]] = part
            yield strip

    def _pair_sums(self, strip: Array, dtype: DType) -> Array:
        """Σ w₁w₂ for each column."""
        vector, group = LANES * self.terms.per_word, self.terms.group * self.terms.per_word
        whole = strip[: len(strip) // group * group].reshape(-1, group, strip.shape[1])
        return np.asarray((whole[:, :vector] * whole[:, vector : 2 * vector]).sum((0, 1), dtype))

    def _as_panels(self, strip: Array) -> Array:
        stored = narrowed(strip, self.stored)
        order, whole = np.arange(self.words), self.words // self.terms.group * self.terms.group
        order[:whole] = order[:whole].reshape(-1, self.terms.vectors, LANES).swapaxes(1, 2).ravel()
        words = stored.reshape(self.words, self.terms.per_word, -1, WIDTH)[order]
        return np.ascontiguousarray(words.transpose(2, 0, 3, 1), self.stored)

    def _integers(self, matrix: Array) -> Iterator[Array]:
        corrections = []
        for strip in self._strips(matrix, I32):
            corrections.append(self._pair_sums(strip, I32))
            yield self._as_panels(strip)
        yield np.concatenate(corrections)

    def _floats(self, matrix: Array) -> Iterator[Array]:
        inputs, outputs = self._sizes(matrix)
        yield np.pad(inputs, (0, -self.depth % WIDTH))
        corrections, scales = [], []
        for strip, sizes in zip(self._strips(matrix, F32), outputs, strict=True):
            strip /= inputs[:, None]
            strip /= sizes
            pair_sums, squares = self._pair_sums(strip, F64), np.einsum("ij,ij->j", strip, strip)
            rest = _power_of_two(np.sqrt(squares / self.depth + np.abs(pair_sums) * pair_weight(self.depth)))
            strip /= rest
            corrections.append((pair_sums / rest**2).astype(F32))
            scales.append(np.where(squares > 0, sizes * rest, 0))  # a column of zeros gives exactly zero
            yield self._as_panels(strip)
        yield np.concatenate([*corrections, *scales])

    def _sizes(self, matrix: Array) -> tuple[Array, list[Array]]:
        """The scale of each input, which is at most 1, and the rough size of each strip's columns."""
        inputs, outputs = np.zeros(self.depth), []
        for strip in self._strips(matrix, F32):
            sizes = np.abs(strip, out=strip)
            outputs.append(_power_of_two(sizes.mean(0), least=-100))
            inputs += np.einsum("ij,j->i", sizes, 1 / outputs[-1])
        signs = np.where(np.arange(self.depth) ** 2 * 40503 % 65521 % 2, F32.type(-1), F32.type(1))
        return _power_of_two(inputs / max(inputs.max(), 1e-30)) * signs, outputs


def pair_weight(depth: int) -> float:
    """What Σ x₁x₂ adds to the mean square of a row or a column. So two outliers that are partners are scaled down."""
    return 0.5 / math.sqrt(depth)


def _power_of_two(sizes: Array, least: int = -40) -> Array:
    """The nearest to each."""
    return np.asarray(np.exp2(np.rint(np.log2(np.maximum(sizes, 2.0**least)))), F32)

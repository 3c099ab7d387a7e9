"""Gives each matrix of `weights-int4` either 4 or 8 bits, so that the least is lost at a given size."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from strop.display.progress import tracked
from strop.ir.types import Array
from strop.ops.blocks import GROUP, N_BITS_BLOCKS
from strop.ops.linear import MatMul
from strop.quantization import compensating
from strop.quantization.compensating import Blocks
from strop.quantization.layers import Layer
from strop.quantization.sensitivity import Sensitivities, place_of
from strop.quantization.weights import sum_of_squares

_SCALE_BITS = 16


def suits(layer: Layer) -> bool:
    """Whether the block kernels can run it."""
    is_matrix = layer.is_table or (isinstance(layer.node.op, MatMul) and layer.weights.ndim == 2)
    return is_matrix and len(layer.weights) % GROUP == 0


@dataclass
class _Matrix:
    """Layers with equal weights, such as tied embeddings, are rounded together and stored once."""

    weights: Array
    layers: list[Layer] = field(default_factory=list)

    def block(self, most: int) -> int:
        return max(size for size in N_BITS_BLOCKS if size <= most and len(self.weights) % size == 0)

    def size(self, bits: int, most: int) -> float:
        """In bits."""
        return self.weights.size * (bits + _SCALE_BITS / self.block(most))

    def hessians(self, seen: Sensitivities | None) -> list[Array]:
        places = dict.fromkeys(map(place_of, self.layers))
        known = [seen.hessians[place] for place in places if seen and place in seen.hessians]
        totals = [sum(spans[1:], spans[0]) for spans in zip(*known, strict=True)]
        return totals if all(np.isfinite(x).all() for x in totals) else []


def _matrices(layers: Sequence[Layer]) -> list[_Matrix]:
    alike: dict[object, list[_Matrix]] = {}
    for layer in layers:
        candidates = alike.setdefault((layer.weights.shape, layer.weights[:, 0].tobytes()), [])
        matrix = next((x for x in candidates if np.array_equal(x.weights, layer.weights)), None)
        if matrix is None:
            candidates.append(matrix := _Matrix(layer.weights))
        matrix.layers.append(layer)
    return [matrix for candidates in alike.values() for matrix in candidates]


def mixed(layers: Sequence[Layer], block: int, bits: float, seen: Sensitivities | None) -> dict[Layer, Blocks]:
    """Each layer's rounded weights. With their scales, they take at most `bits` on average, unless all have only 4."""
    matrices, longest = _matrices(layers), max(N_BITS_BLOCKS)
    comparable = seen is not None and seen.comparable and all(matrix.hessians(seen) for matrix in matrices)
    chosen, losses = [], []
    for matrix in tracked(matrices, "rounding the weights"):
        weights, hessians = matrix.weights, matrix.hessians(seen)
        chosen.append(blocks := compensating.rounded(weights, 4, matrix.block(block), hessians))
        if comparable:
            losses.append(compensating.loss(weights, blocks, hessians))
        else:
            losses.append(_guessed_loss(matrix, blocks))
    room = sum(bits * x.weights.size - x.size(4, block) for x in matrices)
    costs = [x.size(8, longest) - x.size(4, block) for x in matrices]
    for i in sorted(range(len(matrices)), key=lambda i: -losses[i] / costs[i]):
        if costs[i] <= room:
            room -= costs[i]
            chosen[i] = compensating.rounded(matrices[i].weights, 8, matrices[i].block(longest))
    return {layer: blocks for matrix, blocks in zip(matrices, chosen, strict=True) for layer in matrix.layers}


def _guessed_loss(matrix: _Matrix, blocks: Blocks) -> float:
    """Without gradients, the same relative error is taken to cost the same in every layer."""
    weights = matrix.weights
    size = sum_of_squares(weights)
    return len(matrix.layers) * compensating.loss(weights, blocks, []) / (size or 1)

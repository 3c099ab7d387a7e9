"""What a TFLite file says of itself, with tensors as their indices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir.types import I32, Array


@dataclass(frozen=True)
class Tensor:
    name: str
    scalar_type: Any  # NumPy's class; for a string, `bytes_`
    shape: tuple[int, ...]
    signature: tuple[int, ...]  # −1 where a size may vary; empty if the file has none
    scales: Array
    zero_points: Array
    quantized_dimension: int
    block_size: int
    sparsity: dict[str, Any]
    is_constant: bool

    def details(self, index: int, shape: tuple[int, ...]) -> dict[str, Any]:
        per_tensor = self.scales.size == 1
        return {
            "name": self.name,
            "index": index,
            "shape": np.array(shape, I32),
            "shape_signature": np.array(self.signature or shape, I32),
            "dtype": self.scalar_type,
            "quantization": (float(self.scales[0]), int(self.zero_points[0])) if per_tensor else (0.0, 0),
            "quantization_parameters": {
                "scales": self.scales.copy(),
                "zero_points": self.zero_points.copy(),
                "quantized_dimension": self.quantized_dimension,
                "block_size": self.block_size,
            },
            "sparsity_parameters": dict(self.sparsity),
        }


@dataclass(frozen=True)
class Entry:
    """A way into the model, with the names that a Session has for its tensors."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    inner: dict[int, str]  # the other results of operators that a Session can return


@dataclass(frozen=True)
class Declared:
    tensors: list[list[Tensor]]  # of each subgraph
    entries: dict[str | None, Entry]  # by signature. None is the first subgraph
    operators: list[tuple[str, list[int], list[int]]]  # of the first subgraph, with inputs and outputs
    resources: frozenset[str]  # the names of the variables that signatures share

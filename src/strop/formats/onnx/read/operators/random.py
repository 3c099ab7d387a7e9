"""Random operators. One with a `seed` has a generator of its own, and the others share the session's."""

import math

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.onnx.read.operators.creation import chosen_type
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import F32, I32


def _seed(node: Node) -> int | None:
    if (seed := node.get("seed")) is not None and not math.isfinite(seed):
        raise ModelError(f"the seed cannot be {seed}")
    return None if seed is None else int(seed) % 2**32


@operator("RandomUniform", "RandomNormal", most_inputs=0)
@operator("RandomUniformLike", "RandomNormalLike")
def draw(b: GraphBuilder, node: Node, like: Value | None = None) -> Value:
    shape, dtype = like.shape if like else node["shape"], chosen_type(node, like.dtype if like else F32)
    if "Normal" in node.op:
        return b.draw("normal", shape, dtype, seed=_seed(node)) * float(node.get("scale", 1)) + float(
            node.get("mean", 0)
        )
    low, high = float(node.get("low", 0)), float(node.get("high", 1))
    return b.draw("uniform", shape, dtype, seed=_seed(node)) * (high - low) + low


@operator("Bernoulli")
def bernoulli(b: GraphBuilder, node: Node, probability: Value) -> Value:
    wide = b.widened(probability)
    return b.cast(
        b.draw("uniform", wide.shape, wide.dtype, seed=_seed(node)) < wide, chosen_type(node, probability.dtype)
    )


@operator("Multinomial", ranks="2")
def multinomial(b: GraphBuilder, node: Node, logits: Value) -> Value:
    return b.cast(b.random_choice(logits, node.get("sample_size", 1), seed=_seed(node)), chosen_type(node, I32))


@operator("Dropout", ranks="* one one")
def dropout(
    b: GraphBuilder, node: Node, x: Value, ratio: Value | None = None, training: Value | None = None
) -> tuple[Value, Value]:
    if training is None or (training.data is not None and not training.data.item()):
        return x, b.full(x.shape, 1, x.dtype if node.version < 10 else bool)
    share = b.where(b.reshape(training, ()), b.reshape(b.cast(ratio or 0.5, F32), ()), 0)
    kept = b.draw("uniform", x.shape, seed=_seed(node)) >= share
    return b.where(kept, x / b.cast(1 - share, x.dtype), 0), kept

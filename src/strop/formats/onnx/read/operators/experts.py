"""ONNX Runtime's mixtures of experts. Each expert multiplies only the tokens that chose it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError, UnsupportedError
from strop.formats.onnx.read.operators.quantized import packed_weights
from strop.formats.onnx.read.registry import Node, counted, operator, required
from strop.ir.dims import Dim, product
from strop.ir.graph import Value
from strop.ir.types import F32

# An expert's weights [inputs, outputs], from its number and the number of inputs.
_Weights: TypeAlias = Callable[[int, Dim], Value]


def _activated(b: GraphBuilder, node: Node, x: Value) -> Value:
    kind = node.keyword("activation_type", "relu", "gelu", "silu", "identity", "swiglu")
    if kind != "swiglu":
        return {"relu": b.relu(x), "gelu": b.gelu(x, approximate=True), "silu": b.silu(x), "identity": x}[kind]
    interleaved, limit = node.choice("swiglu_fusion", 0, {1: True, 2: False}), node.get("swiglu_limit", math.inf)
    gate, linear = (x[:, ::2], x[:, 1::2]) if interleaved else b.split(x, 2, 1)
    gate, linear = b.clip(gate, high=limit), b.clip(linear, -limit, limit)
    alpha, beta = float(node.get("activation_alpha", 1.0)), float(node.get("activation_beta", 0.0))
    return gate * b.sigmoid(gate * alpha) * (linear + beta)


def _mixed(
    b: GraphBuilder, node: Node, x: Value, logits: Value, shares: Value, layers: list[tuple[_Weights, Value | None]]
) -> Value:
    """The sum of each token's best experts by `logits`, each times its share. Both are [tokens, experts]."""
    for name in ("use_sparse_mixer", "swiglu_limit_after_activation"):
        node.choice(name, 0, {0: None})
    b.budget.foresee(count := b.assume(logits.shape[1], "the number of experts"))
    tokens = b.cast(b.reshape(x, [product(x.shape[:-1]), x.shape[-1]]), F32)
    with b.rules() as rules:
        rules.equal(logits.shape[0], tokens.shape[0], "the numbers of tokens and of the router's rows")
    _, chosen = b.top_k(logits, k := node.get("k", 1))
    shares = b.gather_elements(b.cast(shares, F32), chosen, 1)
    if node.get("normalize_routing_weights"):
        shares /= b.sum(shares, 1, keep=True)
    shares, chosen = b.reshape(shares, [shares.size]), b.reshape(chosen, [chosen.size])
    used = b.true_positions(b.scatter_nd(b.full([count], False), chosen[:, None], b.full(chosen.shape, True)))

    def through(expert: int, y: Value) -> Value:
        for depth, (weights, bias) in enumerate(layers):
            y = _activated(b, node, y) if depth else y
            y = y @ weights(expert, y.shape[1])
            y = y + b.cast(bias[expert], F32) if bias else y
        return y

    def among(first: int, stop: int, expert: Value, y: Value) -> list[Value]:
        """A tree of branches, whose leaves all have the same number of rows, and so share their kernels."""
        if stop - first == 1:
            return [through(first, y)]
        half = (first + stop) // 2
        return b.branch(expert < half, lambda: among(first, half, expert, y), lambda: among(half, stop, expert, y))

    def add_expert(i: Dim, total: Value) -> Step:
        choices = b.true_positions(b.map("equal", chosen, used[i]))
        (y,) = among(0, count, used[i], b.gather(tokens, choices // k))
        y *= b.gather(shares, choices)[:, None]
        return Step([b.scatter_nd(total, (choices // k)[:, None], y, combine="add")])

    (total,) = b.loop(add_expert, [b.full(tokens.shape, 0, F32)], limit=used.size)
    return b.restore_type(b.reshape(total, x.shape), x.dtype)


@operator("com.microsoft.MoE", ranks="2|3 2 3 2 3 2")
def mixture(
    b: GraphBuilder,
    node: Node,
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None = None,
    second: Value | None = None,
    second_bias: Value | None = None,
) -> Value:
    def of(stored: Value) -> _Weights:
        return lambda expert, depth: b.cast(b.transpose(b.reshape(stored[expert], [-1, depth]), [1, 0]), F32)

    layers = [(of(first), first_bias), (of(required(second, 4)), second_bias)]
    return _mixed(b, node, x, logits, b.softmax(b.cast(logits, F32)), layers)


@operator("com.microsoft.QMoE", ranks="2|3 2 3 2|3 2 3 2|3 2", gaps=True, most_inputs=15)
def quantized_mixture(b: GraphBuilder, node: Node, x: Value, logits: Value, *inputs: Value | None) -> Value:
    """Weights, scales and a bias for each of three layers; zero points for each; and the shares, if not by `logits`."""
    node.keyword("quant_type", "int")
    node.choice("weights_prepacked", -1, {-1: None, 0: None})  # for a CPU, both mean the plain order
    given = counted([*inputs, *[None] * (13 - len(inputs))], 13, "inputs after the router's")
    if any(given[6:9]) or given[11]:
        raise UnsupportedError("a third layer is not supported")

    def of(layer: int) -> _Weights:
        packed, scales, zeros = required(given[3 * layer], 2), required(given[3 * layer + 1], 3), given[9 + layer]
        bits = node.get(f"fc{layer + 1}_expert_weight_bits", node.get("expert_weight_bits", 4))
        if bits not in (2, 4, 8) or (zeros and zeros.rank != 3):
            raise UnsupportedError("its weights must have 2, 4 or 8 bits, and zero points only for blocks")

        def weights(expert: int, depth: Dim) -> Value:
            own = b.reshape(scales[expert], [scales.shape[1], -1])
            if not isinstance(block := depth // own.shape[1], int) or block < 1:
                raise ModelError(f"the scales {scales.type} do not suit {depth} inputs")
            return packed_weights(b, packed[expert], own, zeros and zeros[expert], bits, depth, block)

        return weights

    if shares := given[12]:
        return _mixed(b, node, x, logits, shares, [(of(0), given[2]), (of(1), given[5])])
    normalized = replace(node, attributes={**node.attributes, "normalize_routing_weights": 1})
    return _mixed(b, normalized, x, logits, b.softmax(b.cast(logits, F32)), [(of(0), given[2]), (of(1), given[5])])

"""The decoder of every family, as one graph. A run feeds equally many tokens to each of several sequences.

| input | shape | meaning |
|---|---|---|
| tokens | [sequences, tokens] | |
| starts | [sequences] | how many tokens each sequence had before |
| pages | [sequences, length] | the pages of the cache that hold each one's tokens, old and new |
| wanted | [logits] | the tokens whose logits are wanted, counted through all the sequences |

The cache is the graph's variables. The caller gives them their pages, and decides which belong to which sequence.
"""

import functools

import numpy as np

from strop.builder import GraphBuilder
from strop.ir.dims import Dim
from strop.ir.graph import Graph, Value
from strop.ir.pages import PAGE
from strop.ir.types import F16, F32, I32, U16, DType
from strop.language.architecture import Architecture, Blocks, Layer, Rotary, Weights
from strop.ops.attention import RotaryEmbedding
from strop.ops.decoding import BlockMatMul, BlockRows, CachedAttention

_LARGEST_HALF = 65504.0


def decoder(architecture: Architecture, weights: Weights) -> Graph:
    return _Decoder(architecture, weights).graph()


def cache_places(b: GraphBuilder, pages: Value, positions: Value, heads: Dim) -> Value:
    """For each new token and each head of keys, its page, that head, and its place in the page."""
    parts = b.reshape(pages, [-1, 1]), b.iota(heads, I32), b.reshape(positions % PAGE, [-1, 1])
    return b.stack([b.expand(x, [pages.size, heads]) for x in parts], -1)


def as_cached(b: GraphBuilder, x: Value, dtype: DType) -> Value:
    return x if dtype == F32 else b.bitcast(b.cast(b.clip(x, -_LARGEST_HALF, _LARGEST_HALF), F16), U16)


class _Decoder:
    """Between the layers there is a row for each token."""

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        b = self.b = GraphBuilder(keeps_composites=True)
        self.model, self.weights = architecture, weights
        self.constant = functools.cache(self._constant)
        self.frequencies = {x.rotary: b.constant(x.rotary.frequencies, F32) for x in architecture.layers}
        self.tokens = b.input("tokens", ["sequences", "tokens"], I32)
        self.starts = b.input("starts", ["sequences"], I32)
        self.pages = b.input("pages", ["sequences", "length"], I32)
        self.wanted = b.input("wanted", ["logits"], I32)
        self.positions = self.starts[:, None] + b.iota(self.tokens.shape[1], I32)
        page = b.gather_elements(self.pages, self.positions // PAGE, 1)
        self.places = cache_places(b, page, self.positions, architecture.key_heads)
        self.page_count = b.symbol("cache").dim  # one for all layers, so that they share their kernels
        # Beside the error of quantized weights, that of a 16-bit cache does not count.
        self.cache_type = U16 if any(isinstance(x, Blocks) for x in weights.values()) else F32

    def graph(self) -> Graph:
        b = self.b
        with b.at("the embedding"):
            x = self._embedded(b.reshape(self.tokens, [-1]))
        for number, layer in enumerate(self.model.layers):
            with b.at(f"layer {number}, attention"):
                y = self._attention(self._norm(x, f"{number}.attention_norm"), f"{number}.", layer)
                x = x + self._norm(y, f"{number}.post_attention_norm")
            with b.at(f"layer {number}, feed-forward"):
                y = self._feed_forward(self._norm(x, f"{number}.feed_forward_norm"), f"{number}.")
                x = x + self._norm(y, f"{number}.post_feed_forward_norm")
        with b.at("the output layer"):
            x = self._norm(b.gather(x, self.wanted), "norm")
            b.output("logits", self._linear(x, "output" if "output" in self.weights else "embedding"))
        return b.graph()

    def _constant(self, name: str) -> Value:
        x = self.weights[name]
        return self.b.constant(x.data if isinstance(x, Blocks) else x)

    def _embedded(self, tokens: Value) -> Value:
        b, table = self.b, self.weights["embedding"]
        if isinstance(table, Blocks):
            x = b.add(BlockRows(table.format), tokens, self.constant("embedding"))
        else:
            x = b.cast(b.gather(self.constant("embedding"), tokens), F32)
        return x * self.model.embedding_scale

    def _linear(self, x: Value, name: str) -> Value:
        b, matrix = self.b, self.weights[name]
        if isinstance(matrix, Blocks):
            y = b.add(BlockMatMul(matrix.format), x, self.constant(name))
        else:
            y = x @ b.cast(b.transpose(self.constant(name), [1, 0]), F32)
        return y + b.cast(self.constant(f"{name}_bias"), F32) if f"{name}_bias" in self.weights else y

    def _norm(self, x: Value, name: str) -> Value:
        if name not in self.weights:
            return x
        return self.b.normalize(x, -1, epsilon=self.model.epsilon, centre=False) * self.b.cast(self.constant(name), F32)

    def _feed_forward(self, x: Value, prefix: str) -> Value:
        gate = self._linear(x, prefix + "gate")
        gate = self.b.silu(gate) if self.model.activation == "silu" else self.b.gelu(gate, approximate=True)
        return self._linear(gate * self._linear(x, prefix + "up"), prefix + "down")

    def _attention(self, x: Value, prefix: str, layer: Layer) -> Value:
        b, model = self.b, self.model
        q, k, v = (b.reshape(self._linear(x, prefix + name), [x.shape[0], -1, model.head_size]) for name in "qkv")
        q = self._turned(self._norm(q, prefix + "q_norm"), layer.rotary)
        k = self._turned(self._norm(k, prefix + "k_norm"), layer.rotary)
        cache = self._cached(k, prefix + "keys"), self._cached(v, prefix + "values")
        q = b.reshape(q, [*self.tokens.shape, model.heads, model.head_size])
        y = b.add(CachedAttention(model.attention_scale, layer.window), q, *cache, self.pages, self.starts)
        return self._linear(b.reshape(y, [x.shape[0], model.heads * model.head_size]), prefix + "o")

    def _turned(self, x: Value, rotary: Rotary) -> Value:
        b = self.b
        angles = b.cast(b.reshape(self.positions, [-1, 1, 1]), F32) * self.frequencies[rotary]
        cos, sin = (b.map(function, angles) * rotary.magnitude for function in ("cos", "sin"))
        return b.reshape(b.composite(RotaryEmbedding(rotary.interleaved), b.unsqueeze(x, 2), cos, sin), x.shape)

    def _cached(self, x: Value, name: str) -> Value:
        """The variable, with these rows written to it."""
        b = self.b
        page = self.model.key_heads, PAGE, self.model.head_size
        b.variable(name, b.constant(np.empty((0, *page), self.cache_type)))
        before = b.read(name)
        before.set_type(before.type.with_shape((self.page_count, *page)))
        b.assign(name, written := b.scatter_nd(before, self.places, as_cached(b, x, self.cache_type)))
        return written

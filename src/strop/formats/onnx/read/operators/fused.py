"""ONNX Runtime's fusions of activations and norms, taken apart again."""

from dataclasses import replace

from strop.builder import GraphBuilder
from strop.formats.onnx.read.operators.convolution import conv
from strop.formats.onnx.read.operators.elementwise import activated
from strop.formats.onnx.read.operators.linear import gemm
from strop.formats.onnx.read.operators.normalization import layer_normalized
from strop.formats.onnx.read.registry import Node, counted, operator, required
from strop.ir.graph import Value
from strop.ir.types import I32

_EPSILON = 1e-12


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(b: GraphBuilder, node: Node, x: Value, bias: Value | None = None) -> Value:
    return b.restore_type(b.gelu(b.widened(x + bias if bias else x), approximate=node.op.endswith("FastGelu")), x.dtype)


@operator("com.microsoft.GemmFastGelu")
def gemm_gelu(b: GraphBuilder, node: Node, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return gelu(b, node, x @ weights, bias)


@operator("com.microsoft.BiasSplitGelu")
def split_gelu(b: GraphBuilder, node: Node, x: Value, bias: Value) -> Value:
    value, gate = b.split(x + bias, 2, -1)
    return value * b.gelu(gate)


@operator("com.microsoft.QuickGelu")
def quick_gelu(b: GraphBuilder, node: Node, x: Value) -> Value:
    return activated(b, replace(node, op="Swish", attributes={"alpha": node.get("alpha", 1.702)}), x)


@operator("com.microsoft.FusedConv", ranks="3+ 3+ 1")
def fused_conv(
    b: GraphBuilder, node: Node, x: Value, weights: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    y, parameters = conv(b, node, x, weights, bias), node.get("activation_params", [])
    y = y + residual if residual else y
    if node.get("activation") == "Clip":
        return b.clip(y, *counted(parameters, 2, "bounds of a Clip"))
    attributes = dict(zip(("alpha", "beta"), parameters, strict=False))
    return activated(b, replace(node, op=node["activation"], attributes=attributes), y) if node.get("activation") else y


@operator("com.microsoft.FusedGemm")
def fused_gemm(b: GraphBuilder, node: Node, x: Value, y: Value, c: Value | None = None) -> Value:
    prefix = "activation_"
    attributes = {
        name.removeprefix(prefix): value for name, value in node.attributes.items() if name.startswith(prefix)
    }
    return activated(b, replace(node, op=node["activation"], version=13, attributes=attributes), gemm(b, node, x, y, c))


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    b: GraphBuilder,
    node: Node,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
) -> tuple[Value, ...]:
    total, centre = (x + bias if bias else x) + skip, "Simplified" not in node.op
    return *layer_normalized(b, total, scale, shift, epsilon=node.get("epsilon", _EPSILON), centre=centre), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    b: GraphBuilder, node: Node, x: Value, skip: Value, scale: Value, bias: Value | None = None
) -> tuple[Value, ...]:
    return skip_layer_norm(b, node, x, skip, scale, None, bias)


@operator("com.microsoft.EmbedLayerNormalization", ranks="2 2 2 2 2 * * 2 2")
def embed_layer_norm(
    b: GraphBuilder,
    node: Node,
    tokens: Value,
    segments: Value | None = None,
    token_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
) -> tuple[Value, ...]:
    batch, steps = tokens.shape
    total = b.gather(required(token_table, 2), tokens) + b.gather(
        required(position_table, 3), positions or b.iota(steps)
    )
    if segments:
        total += b.gather(required(segment_table, 4), segments)
    y, _, _ = layer_normalized(b, total, required(scale, 5), shift, epsilon=node.get("epsilon", _EPSILON))
    return y, b.sum(b.cast(b.map("equal", mask, 1), I32), 1) if mask else b.full([batch], 0, I32), total

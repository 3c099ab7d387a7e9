"""ONNX Runtime's operators for decoders with a state of fixed size, such as Mamba and gated DeltaNet."""

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.images import channels_first, channels_last, filter_size
from strop.formats.onnx.read.registry import Node, operator, required
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ops.spatial import Window

_CUDA_ONLY = {"state_window": 0, "state_update_capacity": 0, "state_length": 0, "state_channels_last": -1}
_CUDA_ONLY |= {"input_channels": 0, "input_channel_offset": 0}


def _refuse_extensions(node: Node) -> None:
    for name, default in _CUDA_ONLY.items():
        node.choice(name, default, {default: None})


@operator("com.microsoft.CausalConvWithState", ranks="3+ 3 1 3+")
def causal_conv(
    b: GraphBuilder, node: Node, x: Value, weights: Value, bias: Value | None = None, past: Value | None = None
) -> tuple[Value, Value]:
    """A depthwise convolution over the last steps of earlier runs and the new ones."""
    _refuse_extensions(node)
    node.choice("ndim", 1, {1: None})
    window, last = Window(filter_size(b, weights)[0], dilation=node.get("dilation", 1)), node.get("channels_last")
    steps, *held = (b.flatten(y, 2) if last else channels_last(b, y) for y in filter(None, (x, past)))
    kept, channels = window.span - 1, b.assume(weights.shape[0], "the number of channels")
    history = b.concat([*held, steps], 1) if held else b.pad(steps, [0, kept, 0], [0, 0, 0])
    y = b.convolve(history, b.transpose(weights, [2, 1, 0]), [window], groups=channels)
    y = y + bias if bias else y
    y = y if node.keyword("activation", "none", "silu", "swish") == "none" else b.silu(y)
    present = b.narrow(history, 1, steps.shape[1], kept)
    if last:
        return b.reshape(y, x.shape), b.reshape(present, [x.shape[0], kept, *x.shape[2:]])
    return channels_first(b, y), channels_first(b, present)


def _by_head(b: GraphBuilder, x: Value, size: Dim, heads: int) -> Value:
    """[batch, time, own heads × size] as [batch, time, heads, size], with each of its own heads repeated."""
    batch, time, own = *x.shape[:2], dims.floordiv(x.shape[2], size)
    spread = b.expand(
        b.reshape(b.widened(x), [batch, time, own, 1, size]), [batch, time, own, dims.floordiv(heads, own), size]
    )
    return b.reshape(spread, [batch, time, heads, size])


@operator("com.microsoft.LinearAttention", ranks="3 3 3 4 3 3")
def linear_attention(
    b: GraphBuilder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
) -> tuple[Value, Value]:
    """Each head keeps a matrix from keys to values. A gate decays it, and the delta rule adds only what it lacks."""
    _refuse_extensions(node)
    rule = node.keyword("update_rule", "gated_delta", "gated", "delta", "linear")
    (batch, time, width), heads, dtype = q.shape, node["kv_num_heads"], q.dtype
    key_size, value_size, outputs = width // node["q_num_heads"], v.shape[2] // heads, max(heads, node["q_num_heads"])
    q, k, v = _by_head(b, q, key_size, outputs), _by_head(b, k, key_size, heads), _by_head(b, v, value_size, heads)
    q = b.reshape(q, [batch, time, heads, outputs // heads, key_size])
    gates = rates = None
    if rule.startswith("gated"):
        gates = b.map("exp", _by_head(b, decay := required(decay, 4), decay.shape[2] // heads, heads))
    if rule.endswith("delta"):
        rates = _by_head(b, required(rate, 5), 1, heads)

    def step(t: Dim, state: Value) -> Step:
        key, value = k[:, t, :, :, None], v[:, t]
        state = state * gates[:, t, :, :, None] if gates else state
        if rates:
            value = (value - b.sum(state * key, 2)) * rates[:, t]
        state += key * value[:, :, None]
        return Step([state], [b.sum(q[:, t, :, :, :, None] * state[:, :, None], 3)])

    shape = [batch, heads, key_size, value_size]
    state, y = b.loop(step, [b.reshape(b.widened(past), shape) if past else b.full(shape, 0, q.dtype)], limit=time)
    y = b.reshape(b.move_axis(y, 0, 1), [batch, time, outputs * value_size])
    scale = node.get("scale") or 1 / b.map("sqrt", b.tensor(key_size, y.dtype))
    return b.restore_type(y * scale, dtype), b.restore_type(state, past.dtype if past else dtype)


@operator("com.microsoft.LinearAttentionGate")
def gates(
    b: GraphBuilder, node: Node, x: Value, bias: Value, scale: Value, rate: Value | None = None
) -> tuple[Value, ...]:
    decay = b.restore_type(scale * b.softplus(b.widened(x) + bias), x.dtype)
    return (decay, b.sigmoid(rate)) if rate else (decay,)


@operator("com.microsoft.GatedRMSNorm", ranks="1+ 1")
def gated_norm(b: GraphBuilder, node: Node, x: Value, scale: Value, gate: Value) -> Value:
    """Each run of elements as long as the scale is normalized alone."""
    runs = b.reshape(b.widened(x), [*x.shape[:-1], dims.floordiv(x.shape[-1], scale.size), scale.size])
    y = b.reshape(b.normalize(runs, epsilon=node.get("epsilon", 1e-5), centre=False) * b.widened(scale), x.shape)
    squash = b.sigmoid if node.keyword("activation", "silu", "swish", "sigmoid") == "sigmoid" else b.silu
    return b.restore_type(y * squash(b.widened(gate)), x.dtype)


@operator("com.microsoft.GatedAdd")
def gated_add(b: GraphBuilder, node: Node, x: Value, y: Value, gate: Value) -> Value:
    return x + y * gate


@operator("com.microsoft.ScaledSiLU", ranks="* one")
def scaled_silu(b: GraphBuilder, node: Node, x: Value, scale: Value | None = None) -> Value:
    return b.silu(x * (b.cast(b.reshape(scale, ()), x.dtype) if scale else float(node.get("alpha", 1.0))))

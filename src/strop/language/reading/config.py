"""The architecture that a config.json describes, as transformers 4 or 5 wrote it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from strop.errors import UnsupportedError
from strop.ir.types import Array
from strop.language.architecture import Architecture, Layer, Rotary
from strop.language.reading import rotary
from strop.language.reading.families import DEFAULTS, FAMILIES, KNOWN, Family, check_sizes
from strop.language.reading.settings import Settings, is_real

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")

# Tools leave notes of their own in config.json, so an unknown key is refused only if it speaks of the computation.
_COMPUTATION = (
    r"rope|rotary|alibi|att(entio)?n|causal|window|chunk|scal(e|ar|ing)|multiplier|cap|clip|clamp|logit|norm|bias"
    r"|expert|moe|quant|compress|layer|residual|_act|head|embed"
)
_HARMLESS = (
    r"_|transformers|.*(drop|token|flash|implementation|_tp$)|output_|chunk_size_feed_forward|num_logits_to_keep"
    r"|full_attn_mod$|max_window_layers|use_sliding_window|sliding_window(_pattern)?$|mlp_bias|attention_bias"
)


def text_config(config: Settings) -> tuple[Family, Settings]:
    """The family, and the settings of the decoder with their defaults."""
    if (kind := config.text("model_type")) not in (*FAMILIES, "gemma3"):
        raise UnsupportedError(f"it is a {kind!r:.60} model, and {KNOWN}")
    if config.get("quantization_config"):
        method = config.part("quantization_config").text("quant_method", "an unknown method")
        raise UnsupportedError(f"it has a quantization_config, for {method:.40}: use the float model or a GGUF file")
    classes = [
        f"{family.name}for{task}" for family in FAMILIES.values() for task in ("causallm", "conditionalgeneration")
    ]
    if not all(name.lower() in classes for name in config.items("architectures", lambda x: type(x) is str, "names")):
        raise config.refusal("architectures")
    if kind == "gemma3":
        config = config.part("text_config")
        if (kind := config.text("model_type", "gemma3_text")) != "gemma3_text":
            raise config.refusal("model_type")
    family = FAMILIES[kind]
    return family, Settings({**DEFAULTS, **family.defaults, **config.values}, config.where)


def describe(family: Family, config: Settings, context: int | None) -> Architecture:
    width, heads, count = (config.size(key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    key_heads, head_size = config.size("num_key_value_heads", heads), config.size("head_dim", width // heads)
    check_sizes(count, heads, key_heads, head_size)
    windows = _windows(family, config, count)
    ropes = _rope_settings(family, config)
    context = _context(config, ropes[_FULL], context)
    rotaries = {kind: _rotary(rope, config, head_size, context) for kind, rope in ropes.items()}
    layers = [Layer(rotaries[_SLIDING if window else _FULL], window) for window in windows]
    for i in _unturned(family, config, count):
        layers[i] = replace(layers[i], rotary=rotary.unturned(layers[i].rotary))

    scalar = config.positive("query_pre_attn_scalar") if "query_pre_attn_scalar" in family.defaults else head_size
    architecture = Architecture(
        family=family.name,
        layers=tuple(layers),
        vocabulary=config.size("vocab_size"),
        width=width,
        hidden_width=config.size("intermediate_size"),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        context=context,
        epsilon=config.positive("rms_norm_eps", 1e-6),
        attention_scale=1 / math.sqrt(scalar),
        embedding_scale=math.sqrt(width) if family.scales_embedding else 1.0,
        activation=_activation(family, config),
    )
    config.flag("tie_word_embeddings")
    if not config.flag("is_causal", True):
        raise config.refusal("is_causal")
    config.refuse_unread(f"^(?!{_HARMLESS}).*({_COMPUTATION})", "if it cannot change the results, remove it")
    return architecture


def _activation(family: Family, config: Settings) -> Any:
    key = "hidden_act"
    if family.activation != "silu":
        config.get(key)  # Gemma's is a leftover, which transformers ignores
        key = "hidden_activation"
    if not config.has(key):
        return family.activation
    if config.text(key) not in _ACTIVATIONS:
        raise config.refusal(key)
    return _ACTIVATIONS[config.text(key)]


def _windows(family: Family, config: Settings, count: int) -> list[int | None]:
    sliding = [family.windows == "all"] * count
    if family.windows == "late" and config.flag("use_sliding_window"):
        sliding = [i >= config.whole("max_window_layers") for i in range(count)]
    elif family.windows == "periodic":
        sliding = [(i + 1) % config.size("sliding_window_pattern", 6) > 0 for i in range(count)]
    elif family.windows == "none" and config.flag("use_sliding_window"):
        raise config.refusal("use_sliding_window")
    if config.has("layer_types"):
        kinds = config.items("layer_types", lambda x: isinstance(x, str), "names", count)
        listed = [kind == _SLIDING for kind in kinds]
        may_differ = family.windows == "periodic" or (family.windows == "late" and config.flag("use_sliding_window"))
        # In other families transformers ignores the list, and other engines do not.
        ambiguous = not may_differ and listed != sliding and (any(listed) or config.has("sliding_window"))
        if ambiguous or not set(kinds) <= {_SLIDING, _FULL}:
            raise config.refusal("layer_types")
        sliding = listed
    if not any(sliding) or (family.windows != "periodic" and not config.has("sliding_window")):
        return [None] * count
    return [config.size("sliding_window") if slides else None for slides in sliding]


def _unturned(family: Family, config: Settings, count: int) -> list[int]:
    if not family.unturned_period:
        return []
    period = config.size("no_rope_layer_interval", family.unturned_period)
    if not config.has("no_rope_layers"):
        return list(range(period - 1, count, period))
    turns = config.items("no_rope_layers", lambda x: x in (0, 1), "zeros and ones", count)  # despite its name
    return [i for i in range(count) if not turns[i]]


def _rope_settings(family: Family, config: Settings) -> dict[str, Settings]:
    """For each type of layer, in one spelling: rope_parameters has replaced rope_scaling and several loose keys."""
    old, new = config.part("rope_scaling"), config.part("rope_parameters")
    loose = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    original = {"original_max_position_embeddings": config.get("original_max_position_embeddings")}

    def merged(where: Settings, *parts: Any) -> Settings:
        return Settings({key: x for part in parts for key, x in part.items() if x is not None}, where.where)

    if family.windows != "periodic":
        given = old if old.values else new
        # With both spellings, transformers 5 forgets the base in the new one. That cannot be what the file means.
        kept = {"rope_theta": new.get("rope_theta")}
        return dict.fromkeys([_FULL, _SLIDING], merged(given, loose, kept, given.values, original))
    full, sliding = new.part(_FULL), new.part(_SLIDING)
    new.refuse_unread()
    return {
        _FULL: merged(old if old.values else full, loose, full.values, old.values),
        _SLIDING: merged(sliding, loose, {"rope_theta": config.positive("rope_local_base_freq", 1e4)}, sliding.values),
    }


def _scaling(rope: Settings, config: Settings) -> str:
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "su" or (kind == "yarn" and config.get("model_type") == "phi3"):  # Phi-3's older names
        return "longrope"
    if kind not in _SCALINGS:
        raise rope.refusal("rope_type" if rope.has("rope_type") else "type", f"it knows {', '.join(_SCALINGS)}")
    return kind


def _context(config: Settings, rope: Settings, asked: int | None) -> int:
    most, kind = config.size("max_position_embeddings"), _scaling(rope, config)
    original = rope.size("original_max_position_embeddings", most)
    if kind == "yarn":  # Qwen's manual has users add the scaling, and leave max_position_embeddings as it is
        most = max(most, min(int(original * rope.positive("factor", 1)), (1 << 31) - 1))
    return rotary.context_of(asked, most, original if kind == "longrope" else None)


def _rotary(rope: Settings, config: Settings, head_size: int, context: int) -> Rotary:
    kind, base, share = (
        _scaling(rope, config),
        rope.positive("rope_theta", 1e4),
        rope.positive("partial_rotary_factor", 1),
    )
    if share != 1 and config.get("model_type") != "phi3":
        raise rope.refusal("partial_rotary_factor")
    frequencies, magnitude = rotary.plain(base, int(head_size * share), head_size), 1.0
    most = config.size("max_position_embeddings")
    original = rope.size("original_max_position_embeddings", most)
    if kind == "linear":
        frequencies = frequencies / rope.positive("factor")
    elif kind == "dynamic":
        rope.positive("factor")  # it changes nothing within max_position_embeddings
    elif kind == "llama3":
        bounds = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        frequencies = rotary.llama3(frequencies, rope.positive("factor"), original, *bounds)
    elif kind == "yarn":
        factor = rope.positive("factor", most / original)
        turns = rope.positive("beta_fast", 32), rope.positive("beta_slow", 1)
        frequencies = rotary.yarn(frequencies, base, factor, original, turns, rope.flag("truncate", True))
        magnitude = rope.positive("attention_factor", _yarn_magnitude(rope, factor))
    elif kind == "longrope":
        short, long = (_factors(rope, key, len(frequencies)) for key in ("short_factor", "long_factor"))
        frequencies = frequencies / (long if context > original else short)
        usual = rotary.longrope_magnitude(rope.positive("factor", most / original), original)
        magnitude = rope.positive("attention_factor", usual)
    rope.get("finetuned")
    rope.refuse_unread()
    return rotary.finished(frequencies, magnitude)


def _yarn_magnitude(rope: Settings, factor: float) -> float:
    if not all([rope.get("mscale"), rope.get("mscale_all_dim")]):
        return rotary.yarn_magnitude(factor)
    above, below = (rotary.yarn_magnitude(factor, rope.positive(key)) for key in ("mscale", "mscale_all_dim"))
    return above / below


def _factors(rope: Settings, key: str, count: int) -> Array:
    return np.array(rope.items(key, lambda x: is_real(x) and x > 1e-30, "positive numbers", count), float)

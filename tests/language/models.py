"""Tiny random language models, each with a tokenizer and a chat template. No PyTorch is needed.

    write_folder(tmp_path / "model", "qwen3")
    write_gguf(tmp_path / "model.gguf", "llama", "Q8_0", hidden_size=256, max_position_embeddings=64)

Keywords are those of config.json. With the same ones and the same seed, the folder and the file hold the same model.
"""

import json
import math
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import save_file

from tests.language import vocabularies

_COMMON = {
    "vocab_size": vocabularies.SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
    "pad_token_id": None,
}
_GEMMA = {"model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}
_SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "smollm3": {"num_hidden_layers": 4, "tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma3": _GEMMA | {"sliding_window": 8, "sliding_window_pattern": 2, "rope_local_base_freq": 100.0},
    "phi3": {"original_max_position_embeddings": 512},
}
FAMILIES = list(_SETTINGS)

# The formats that the gguf package cannot quantize to, with the places of a block's float16 scales.
_SCALES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "IQ4_NL": (0,)}
_SCALES["IQ4_XS"] = (0,)


def config_of(family="llama", **settings):
    style = vocabularies.STYLES[family]
    ids = {
        "bos_token_id": style.bos and vocabularies.token_id(family, style.bos),
        "eos_token_id": vocabularies.token_id(family, style.eos),
    }
    return {"model_type": family} | _COMMON | ids | _SETTINGS[family] | settings


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def tensors_of(family, config, seed=0):
    """By the names that transformers gives them, in float32."""
    rng, tensors = np.random.default_rng(seed), {}
    width, hidden, head = config["hidden_size"], config["intermediate_size"], _head_size(config)
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head

    def linear(name, rows, columns, bias=False):
        tensors[f"{name}.weight"] = rng.standard_normal((rows, columns), np.float32) / math.sqrt(columns)
        if bias:
            tensors[f"{name}.bias"] = 0.3 * rng.standard_normal(rows, np.float32)

    def norm(name, size):
        tensors[f"{name}.weight"] = 0.2 * rng.standard_normal(size, np.float32) + (0 if family == "gemma3" else 1)

    linear("model.embed_tokens", config["vocab_size"], width)
    for i in range(config["num_hidden_layers"]):
        layer, attention, mlp = (f"model.layers.{i}{part}" for part in ("", ".self_attn", ".mlp"))
        if family == "phi3":
            linear(f"{attention}.qkv_proj", queries + 2 * keys, width)
            linear(f"{mlp}.gate_up_proj", 2 * hidden, width)
        else:
            for name, rows in (("q", queries), ("k", keys), ("v", keys)):
                linear(f"{attention}.{name}_proj", rows, width, family == "qwen2" or config.get("attention_bias"))
            for name in ("gate", "up"):
                linear(f"{mlp}.{name}_proj", hidden, width, config.get("mlp_bias"))
        linear(f"{attention}.o_proj", width, queries, config.get("attention_bias"))
        linear(f"{mlp}.down_proj", width, hidden, config.get("mlp_bias"))
        for name in ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * (family == "gemma3"):
            norm(f"{layer}.{name}_layernorm", width)
        if family in ("qwen3", "gemma3"):
            norm(f"{attention}.q_norm", head)
            norm(f"{attention}.k_norm", head)
    norm("model.norm", width)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width)
    return tensors


def write_folder(folder, family="llama", dtype="float32", *, seed=0, shards=1, generation=None, **settings):
    """`generation` is added to generation_config.json."""
    folder, config = Path(folder), config_of(family, **settings)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: x.astype(dtype) for name, x in tensors_of(family, config, seed).items()}
    files = {"config.json": config} | vocabularies.folder_files(family)
    files["generation_config.json"] = {"eos_token_id": config["eos_token_id"]} | (generation or {})
    places = dict.fromkeys(tensors, "model.safetensors")
    if shards > 1:
        places = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    for shard in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == shard}, folder / shard, {"format": "pt"})
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value, ensure_ascii=False), "utf-8")
    return folder


def write_gguf(path, family="llama", kind="F32", *, seed=0, parts=1, metadata=None, edit=None, **settings):
    """Writes what llama.cpp's converter would, and returns the path of the first part.

    `kind` is the matrices' type. For a K-quant their widths must be multiples of 256, and their blocks are random.
    `metadata` adds or replaces keys, and None removes one. `edit` may change the dictionary of float32 tensors.
    """
    config, architecture = config_of(family, **settings), "llama" if family == "mistral" else family
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names, tensors = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}
    for name, x in tensors_of(family, config, seed).items():
        if architecture in ("llama", "smollm3") and (".q_proj" in name or ".k_proj" in name):
            x = x.reshape(-1, 2, _head_size(config) // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        if family == "gemma3" and name.endswith("norm.weight"):
            x = x + 1
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = x
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=-(-len(tensors) // parts) if parts > 1 else 0)
    writer.add_name(f"A tiny {family}")
    _add_sizes(writer, family, config)
    tensors |= _add_rotary(writer, family, config)
    vocabularies.add_to_gguf(writer, family, config["vocab_size"])
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if edit:
        edit(tensors)
    rng = np.random.default_rng(seed)
    for name, x in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
        data = _random_blocks(x.shape, stored, rng) if stored.name in _SCALES else gguf.quantize(x, stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _random_blocks(shape, kind, rng):
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (math.prod(shape) // elements, size), np.uint8)
    halves, places = blocks.view(np.float16), [place // 2 for place in _SCALES[kind.name]]
    halves[:, places] = 1
    spread = np.sqrt(np.square(gguf.dequantize(blocks, kind)).mean(1, keepdims=True))
    halves[:, places] = rng.choice([-1, 1], spread.shape) / (spread + 1) / math.sqrt(shape[1])
    return blocks.reshape(shape[0], -1)


def _add_sizes(writer, family, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "head_dim" in config:
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    if family in ("gemma3", "phi3"):
        writer.add_sliding_window(config.get("sliding_window") or 0)
    if family == "gemma3":
        writer.add_sliding_window_pattern(config["sliding_window_pattern"])
        writer.add_rope_freq_base_swa(config["rope_local_base_freq"])


def _add_rotary(writer, family, config):
    """Returns the tensors that go with the settings. Only config.json's old spelling is understood."""
    scaling, turned = config.get("rope_scaling") or {}, int(_head_size(config) * config.get("partial_rotary_factor", 1))
    kind = scaling.get("rope_type", scaling.get("type"))
    original = config.get("original_max_position_embeddings", scaling.get("original_max_position_embeddings"))
    writer.add_rope_freq_base(config["rope_theta"])
    if family in ("llama", "mistral", "smollm3", "phi3"):
        writer.add_rope_dimension_count(turned)
    if original and kind != "llama3":
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(scaling["factor"])
        if "beta_fast" in scaling:
            writer.add_rope_scaling_yarn_beta_fast(scaling["beta_fast"])
            writer.add_rope_scaling_yarn_beta_slow(scaling["beta_slow"])
        if "attention_factor" in scaling:
            writer.add_rope_scaling_yarn_attn_factor(scaling["attention_factor"])
    elif kind == "llama3":
        turns = original * config["rope_theta"] ** -(np.arange(0, turned, 2) / turned) / (2 * math.pi)
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        return {"rope_freqs.weight": np.float32(1 / (kept + (1 - kept) / scaling["factor"]))}
    elif kind in ("longrope", "su"):
        growth = config["max_position_embeddings"] / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(growth, original)))
        return {f"rope_factors_{name}.weight": np.float32(scaling[f"{name}_factor"]) for name in ("long", "short")}
    return {}

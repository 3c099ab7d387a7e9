"""Hugging Face folders as users have them, and what is refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import strop
from strop.language.checkpoint import is_language_model, open_checkpoint
from strop.language.engine import Engine
from tests.language.models import write_folder, write_gguf
from tests.language.test_families import YARN, longrope
from tests.language.test_gguf import assert_same_weights
from tests.language.test_tokenizer import edited


def with_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_shards_and_types(dtype, tmp_path):
    whole, sharded = (
        write_folder(tmp_path / "a", "gemma3", dtype),
        write_folder(tmp_path / "b", "gemma3", dtype, shards=3),
    )
    assert_same_weights(whole, sharded)
    weights, stored = open_checkpoint(sharded).weights(), load_file(whole / "model.safetensors")
    assert weights["1.up"].dtype == dtype and np.array_equal(
        weights["1.up"], stored["model.layers.1.mlp.up_proj.weight"]
    )
    assert np.array_equal(weights["norm"], stored["model.norm.weight"].astype(np.float32) + 1)  # not rounded again


def test_a_file_stands_for_its_folder(tmp_path):
    folder = write_folder(tmp_path)
    for path in (folder, folder / "config.json", folder / "model.safetensors"):
        assert is_language_model(path) and open_checkpoint(str(path)).file.name == folder.name
    for path in (folder, folder / "model.safetensors"):
        with pytest.raises(strop.StropError, match=r"strop\.LanguageModel"):
            strop.Session(path)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_gemma(prefix, tmp_path):
    def renamed(tensors):
        others = {"vision_tower.x": np.ones(3, "i8"), "model.multi_modal_projector.y": np.ones(2, "f4")}
        return others | {name.replace("model.", prefix, 1): x for name, x in tensors.items()}

    text, both = write_folder(tmp_path / "a", "gemma3"), with_tensors(write_folder(tmp_path / "b", "gemma3"), renamed)
    config = json.loads((text / "config.json").read_text())
    (both / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": config, "eos_token_id": [7, 8]})
    )
    assert_same_weights(text, both)
    assert open_checkpoint(both).architecture == open_checkpoint(text).architecture
    assert {7, 8} < open_checkpoint(both).tokenizer.stops


def test_tied_weights_however_they_are_stored(tmp_path):
    name, clean = "model.embed_tokens.weight", write_folder(tmp_path / "clean", "qwen2")
    for change in (
        lambda tensors: tensors | {"lm_head.weight": tensors[name].copy()},
        lambda tensors: {key.replace(name, "lm_head.weight"): x for key, x in tensors.items()},
        lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")},
    ):
        assert_same_weights(with_tensors(write_folder(tmp_path / "other", "qwen2"), change), clean)


def test_notes_in_a_config_change_nothing(tmp_path):
    notes = {"_name_or_path": "x", "unsloth_fixed": True, "attention_dropout": 0.1, "rope_interleaved": False}
    notes |= {"_attn_implementation": "eager", "pretraining_tp": 2, "architectures": ["LLaMAForCausalLM"]}
    noted, clean = write_folder(tmp_path / "a", **notes), write_folder(tmp_path / "b")
    (noted / "config.json").write_text((noted / "config.json").read_text(), "utf-8-sig")
    assert open_checkpoint(noted).architecture == open_checkpoint(clean).architecture


def test_the_cache_follows_the_config_and_every_shard(tmp_path):
    def run():
        engine = Engine(open_checkpoint(folder), threads=1, cache=tmp_path / "cache")
        return engine.from_cache, engine.start().feed([1, 2]).tolist()

    folder = write_folder(tmp_path / "m", shards=2, num_hidden_layers=1)
    (was_cached, logits), again = run(), run()
    assert not was_cached and again == (True, logits)
    for changes in ({"seed": 1}, {"rms_norm_eps": 0.1}):
        write_folder(folder, shards=2, num_hidden_layers=1, **changes)
        was_cached, changed = run()
        assert not was_cached and changed != logits


def test_the_context(tmp_path):
    for write, path in ((write_folder, tmp_path / "m"), (write_gguf, tmp_path / "m.gguf")):
        write(path)
        assert [open_checkpoint(path, asked).architecture.context for asked in (None, np.int64(9))] == [512, 9]
        for asked in (513, 0, 1.5, True):
            with pytest.raises(strop.InputError, match="the context"):
                open_checkpoint(path, asked)
        write(path, "qwen2", rope_scaling=YARN, max_position_embeddings=128)
        assert open_checkpoint(path).architecture.context == 512
        write(path, "phi3", **longrope(8, 32))
        short, long = (open_checkpoint(path, asked).architecture for asked in (None, 33))
        assert short.context == 32
        assert [x.layers[0].rotary.frequencies[0] for x in (short, long)] == pytest.approx([1, 1 / 1.5])


def test_sampling_and_stops(tmp_path):
    given = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    checkpoint = open_checkpoint(write_folder(tmp_path, generation=given | {"do_sample": True, "eos_token_id": [5, 6]}))
    assert checkpoint.sampling == given and {5, 6} < checkpoint.tokenizer.stops
    assert open_checkpoint(write_folder(tmp_path, generation={"do_sample": False})).sampling == {"temperature": 0}
    (tmp_path / "generation_config.json").unlink()
    assert open_checkpoint(tmp_path).sampling == {}


def test_each_place_of_a_chat_template(tmp_path):
    config = write_folder(tmp_path) / "tokenizer_config.json"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    edited(config, lambda x: x.update(chat_template=named))
    assert open_checkpoint(tmp_path).chat_template == "usual"
    edited(config, lambda x: x.pop("chat_template"))
    assert open_checkpoint(tmp_path).chat_template is None
    (tmp_path / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert open_checkpoint(tmp_path).chat_template == "processor"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown")
    assert open_checkpoint(tmp_path).chat_template == "own"


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"model_type": "mixtral"}, "a 'mixtral' model, and strop reads Llama"),
        ("llama", {"architectures": ["LlamaBidirectionalModel"]}, "architectures is .'LlamaBidirectionalModel'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config, for awq"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is True"),
        ("llama", {"embedding_multiplier": 12}, "embedding_multiplier is 12"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "rope_scaling.type is 'mrope'"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "rope_parameters.rope_type is 'proportional'"),
        ("llama", {"rope_scaling": YARN | {"attn_factor": 0.9}}, "rope_scaling.attn_factor is 0.9"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"hidden_size": "64"}, "hidden_size must be a positive whole number, got '64'"),
        ("llama", {"num_hidden_layers": 10**9}, "STROP_MAX_LAYERS"),
        ("mistral", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}, "layer_types is"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types is .*linear_attention"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("phi3", longrope(7, 32), "short_factor must be a list of 8 positive numbers"),
        ("qwen2", {"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
        ("qwen2", {"model_type": "llama"}, "a bias for '0.q', where config.json gives it none"),
        ("llama", {"model_type": "qwen2"}, "lacks the tensor 'model.layers.0.self_attn.q_proj.bias'"),
        ("qwen3", {"model_type": "llama"}, "the tensor 'model.layers.0.self_attn.k_norm.weight', which strop does not"),
    ],
)
def test_a_setting_is_refused_by_name(family, settings, words, tmp_path):
    edited(write_folder(tmp_path / "m", family) / "config.json", lambda config: config.update(settings))
    with pytest.raises(strop.StropError, match=f"^m: .*{words}"):
        open_checkpoint(tmp_path / "m").weights()


def test_files_that_are_missing_or_damaged(tmp_path):
    def refused(words):
        with pytest.raises(strop.StropError, match=f"^m: .*{words}"):
            checkpoint = open_checkpoint(folder)
            checkpoint.weights()
            _ = checkpoint.tokenizer

    folder = write_folder(tmp_path / "m")
    weights = folder / "model.safetensors"
    (folder / "tokenizer.json").unlink()
    refused("it has no tokenizer.json")
    weights.write_bytes(weights.read_bytes()[:-8])
    refused("cut short")
    with_tensors(write_folder(folder), lambda tensors: {name: x.astype("i1") for name, x in tensors.items()})
    refused("has the type I8")
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    refused("git lfs pull")
    weights.unlink()
    refused("no model.safetensors or model.safetensors.index.json")
    (folder / "config.json").write_text("{,")
    refused("config.json is not valid JSON")
    (folder / "config.json").rename(folder / "a.gguf")
    refused("no config.json. Name one of its GGUF files: a.gguf")


def test_no_file_outside_the_folder_is_read(tmp_path):
    folder, other = write_folder(tmp_path / "m", shards=2), write_folder(tmp_path / "other")
    edited(folder / "model.safetensors.index.json", lambda x: x["weight_map"].update(x="../other/model.safetensors"))
    with pytest.raises(strop.ModelError, match="outside its folder"):
        open_checkpoint(folder).weights()
    for name in ("chat_template.jinja", "model.safetensors"):
        (folder / name).symlink_to(other / "config.json")
        with pytest.raises(strop.ModelError, match=f"{name} is a link to .* outside its folder"):
            _ = open_checkpoint(folder).chat_template

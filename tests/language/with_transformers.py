"""Answers `oracles.ask_transformers`, in the environment that has PyTorch."""

import json
import sys

import torch
import transformers

from strop.language.checkpoint import open_checkpoint


def _logits(model, tokens):
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0].tolist()


def logits(folder, tokens, saved):
    """Also saves the model again, as this version of transformers writes it."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    model.save_pretrained(saved, max_shard_size="200KB")
    return _logits(model, tokens)


def multimodal_logits(folder, tokens, saved):
    """Saves the Gemma in the folder with a vision tower, and gives the logits of the two together."""
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(saved)
    return _logits(model, tokens)


def tokens(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    special = tokenizer(texts, add_special_tokens=False).input_ids
    own = open_checkpoint(folder).tokenizer
    return {
        "special": special,
        "decoded": tokenizer.batch_decode(special),
        "begins": tokenizer("").input_ids,
        # This environment has the older `tokenizers` that transformers needs, and strop must work with that too.
        "strop's": [own.encode(text, special=True) for text in texts],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("\n" + json.dumps([globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]))

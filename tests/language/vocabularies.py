"""A small tokenizer in the manner of each family, as a folder's files and as a GGUF file's metadata."""

import functools
import itertools
import re
from collections import Counter
from dataclasses import dataclass

SIZE = 384
_MERGES = 100
_CORPUS = """The sky is blue because the air scatters blue light more than red light. Why is the sky blue? It's the
light of the sun, and they're the same in the evening. Hello, world! Hello there, user and assistant and system.

    def main():
        return 1234 + 12345
Grüße, café, café, naïve. 你好，你好，世界。 Привет, привет! 🙂🙂 ... !!! ???"""

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
_WORDS += r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def _template(first, start, middle, end, assistant="assistant"):
    role = f"{{{{ '{assistant}' if message['role'] == 'assistant' else message['role'] }}}}"
    turn = f"{start}{role}{middle}{{{{ message['content'] }}}}{end}"
    prompt = f"{{% if add_generation_prompt %}}{start}{assistant}{middle}{{% endif %}}"
    return f"{first}{{% for message in messages %}}{turn}{{% endfor %}}{prompt}"


@dataclass(frozen=True)
class Style:
    kind: str  # GGUF's name for a byte-level pre-tokenizer, or "sentencepiece"
    controls: tuple
    bos: str | None
    eos: str
    template: str
    adds_bos: bool = True
    words: tuple = ()  # added tokens that are no control tokens
    space_prefix: bool = True


_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHATML_TEMPLATE = _template("", "<|im_start|>", "\n", "<|im_end|>\n")
STYLES = {
    "llama": Style(
        "llama-bpe",
        ("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        "<|begin_of_text|>",
        "<|eot_id|>",
        _template("{{ bos_token }}", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),
    ),
    "smollm3": Style("smollm", _CHATML, "<|im_start|>", "<|im_end|>", _CHATML_TEMPLATE, adds_bos=False),
    "qwen2": Style("qwen2", _CHATML, None, "<|im_end|>", _CHATML_TEMPLATE, adds_bos=False),
    "qwen3": Style("qwen2", _CHATML, None, "<|im_end|>", _CHATML_TEMPLATE, False, ("<think>", "</think>")),
    "mistral": Style(
        "sentencepiece",
        ("<unk>", "<s>", "</s>", "[INST]", "[/INST]"),
        "<s>",
        "</s>",
        "{{ bos_token }}{% for message in messages %}{% if message['role'] == 'assistant' %}"
        "{{ ' ' + message['content'] + eos_token }}{% else %}[INST] {{ message['content'] }}[/INST]{% endif %}"
        "{% endfor %}",
    ),
    "gemma3": Style(
        "sentencepiece",
        ("<unk>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"),
        "<bos>",
        "<end_of_turn>",
        _template("{{ bos_token }}", "<start_of_turn>", "\n", "<end_of_turn>\n", "model"),
        words=("\n\n", "<table>"),
        space_prefix=False,
    ),
    "phi3": Style(
        "sentencepiece",
        ("<unk>", "<s>", "</s>", "<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
        "<s>",
        "<|end|>",
        "{% for message in messages %}{{ '<|' + message['role'] + '|>\n' + message['content'] + '<|end|>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}",
        adds_bos=False,
    ),
}


def _trained(words, count):
    """The first merges of byte-pair encoding."""
    words, merges = [list(word) for word in words], []
    while len(merges) < count:
        left, right = Counter(pair for word in words for pair in itertools.pairwise(word)).most_common(1)[0][0]
        merges.append((left, right))
        for word in words:
            for i in range(len(word)):
                if word[i : i + 2] == [left, right]:
                    word[i : i + 2] = [left + right]
    return merges


def _byte_letters():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = itertools.count(256)
    return [chr(byte if byte in visible else next(others)) for byte in range(256)]


@functools.cache
def _tokens(family):
    """The texts by id, and the merges."""
    style = STYLES[family]
    words = re.findall(r" ?\w+| ?[^\w\s]+|\s+", _CORPUS)
    if style.kind != "sentencepiece":
        letters = _byte_letters()
        merges = _trained([[letters[byte] for byte in word.encode()] for word in words], _MERGES)
        return [*letters, *map("".join, merges), *style.controls, *style.words], merges
    words = [word.replace(" ", "▁") for word in words if word.isascii() and "\n" not in word]
    letters, merges = sorted({*"".join(words), "é", "好"}), _trained(words, _MERGES - 45)
    tokens = [*style.controls, *style.words, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*map("".join, merges), *letters]
    # SentencePiece joins any two pieces that make a third.
    halves = [(text[:i], text[i:]) for text in map("".join, merges) for i in range(1, len(text))]
    return tokens, [pair for pair in halves if set(pair) <= set(tokens)]


def token_id(family, text):
    return _tokens(family)[0].index(text)


def _byte_level(style):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    if style.kind == "smollm":
        steps = [{"type": "Digits", "individual_digits": True}, byte_level]
    else:
        pattern = _WORDS.replace("DIGITS", r"\p{N}" if style.kind == "qwen2" else r"\p{N}{1,3}")
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps = [split, byte_level | {"use_regex": False}]
    return {
        "normalizer": {"type": "NFC"} if style.kind == "qwen2" else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level,
        "model": {"ignore_merges": style.kind == "llama-bpe"},
    }


def _sentencepiece(style):
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    prefixed = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    decoders += [{"type": "Fuse"}] + [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * style.space_prefix
    return {
        "normalizer": prefixed if style.space_prefix else spaces,
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    }


def folder_files(family):
    """tokenizer.json and tokenizer_config.json, as JSON values."""
    style, (tokens, merges) = STYLES[family], _tokens(family)
    spec = _sentencepiece(style) if style.kind == "sentencepiece" else _byte_level(style)
    added = [
        {"id": tokens.index(text), "content": text, "special": text in style.controls, "normalized": False}
        | {"single_word": False, "lstrip": False, "rstrip": family == "phi3" and text not in _PHI_KEEPS_SPACE}
        for text in (*style.controls, *style.words)
    ]
    inside = tokens if style.kind == "sentencepiece" else tokens[: -len(added)]
    spec["model"] |= {"type": "BPE", "vocab": {text: i for i, text in enumerate(inside)}, "merges": merges}
    spec |= {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added, "post_processor": None}
    if style.adds_bos:
        single = [{"SpecialToken": {"id": style.bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {style.bos: {"id": style.bos, "ids": [tokens.index(style.bos)], "tokens": [style.bos]}},
        }
    settings = {"bos_token": style.bos, "eos_token": style.eos, "chat_template": style.template}
    return {"tokenizer.json": spec, "tokenizer_config.json": settings | {"tokenizer_class": "PreTrainedTokenizerFast"}}


_PHI_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def add_to_gguf(writer, family, size):
    from gguf import TokenType

    style, (tokens, merges) = STYLES[family], _tokens(family)
    kinds = dict.fromkeys(style.controls, TokenType.CONTROL) | dict.fromkeys(style.words, TokenType.USER_DEFINED)
    kinds |= {"<unk>": TokenType.UNKNOWN} | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    spare = range(len(tokens), size)
    writer.add_token_list([*tokens, *(f"[PAD{i}]" for i in spare)])
    writer.add_token_types([kinds.get(text, TokenType.NORMAL) for text in tokens] + [TokenType.UNUSED] * len(spare))
    if style.kind == "sentencepiece":
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(i) for i in range(size)])
        writer.add_add_space_prefix(style.space_prefix)
        writer.add_unk_token_id(0)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(style.kind)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    if style.bos:
        writer.add_bos_token_id(tokens.index(style.bos))
    writer.add_eos_token_id(tokens.index(style.eos))
    writer.add_add_bos_token(style.adds_bos)
    writer.add_chat_template(style.template)

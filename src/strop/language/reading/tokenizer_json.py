"""The tokenizer of a folder: tokenizer.json, and what tokenizer_config.json adds to it."""

from collections.abc import Iterator
from typing import Any

from strop.errors import ModelError, UnsupportedError
from strop.language.reading.settings import Settings, is_whole
from strop.language.vocabulary import Added, Vocabulary, listed_merges

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_DECODERS = ("Sequence", "ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip")
_GAP = 1 << 16  # ids that no token has


def read(spec: Settings, config: Settings, older: Settings, stops: list[int]) -> Vocabulary:
    """`older` is special_tokens_map.json, whose settings have since moved to `config`."""
    model = spec.part("model")
    if model.text("type", "BPE") != "BPE":
        raise model.refusal("type", "it reads BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise model.refusal(key)
    entries = spec.items("added_tokens", lambda x: isinstance(x, dict), "objects")
    added = {token.id: token for token in (_added(Settings(x, f"{spec.where}added_tokens.")) for x in entries)}
    listed = config.part("added_tokens_decoder")
    for key in listed.values:
        token = _added(listed.part(key), int(key) if key.isdecimal() and len(key) < 10 else None)
        added[token.id] = token
    tokens = _tokens(model.part("vocab").values, list(added.values()))

    decoders = {step.text("type"): step for step in _steps(spec.part("decoder"), "decoders")}
    for kind in decoders:
        if kind not in _DECODERS:
            raise UnsupportedError(
                f"tokenizer.json has a decoder of the type {kind!r:.60}, which strop does not support"
            )
    if not decoders:
        raise ModelError("tokenizer.json has no decoder")
    space_prefix = "Strip" in decoders and decoders["Strip"].whole("start", 0) > 0
    if metaspace := decoders.get("Metaspace"):
        space_prefix = metaspace.text("prepend_scheme", "always") != "never" and metaspace.flag(
            "add_prefix_space", True
        )

    texts = {role: _text(config if role in config.values else older, role) for role in _ROLES}
    pipeline = {key: spec.get(key) for key in ("version", "normalizer", "piece_normalizer", "pre_tokenizer")}
    pipeline["model"] = {key: x for key, x in model.values.items() if key not in ("vocab", "merges")} | {"type": "BPE"}
    return Vocabulary(
        tokens=tokens,
        merges=listed_merges(_merges(model)),
        added=list(added.values()),
        pipeline={key: value for key, value in pipeline.items() if value is not None},
        byte_level="ByteLevel" in decoders,
        space_prefix=space_prefix,
        roles=_ids_of(texts, added, model.part("vocab").values),
        adds_bos=config.flag("add_bos_token", _begins_with_a_token(spec.part("post_processor"))),
        stops=stops,
    )


def _added(entry: Settings, number: int | None = None) -> Added:
    flags = {key: entry.flag(key) for key in ("lstrip", "rstrip", "single_word", "normalized")}
    return Added(entry.whole("id", number), entry.text("content"), entry.flag("special"), **flags)


def _tokens(ids: Any, added: list[Added]) -> list[str]:
    numbers = [*ids.values(), *(token.id for token in added)]
    if set(map(type, numbers)) != {int} or min(numbers) < 0 or not is_whole(len(numbers) + _GAP - max(numbers)):
        raise ModelError("tokenizer.json must number its tokens from 0")
    tokens = [""] * (max(numbers) + 1)
    for text, number in ids.items():
        tokens[number] = text
    for token in added:
        tokens[token.id] = token.text
    return tokens


def _merges(model: Settings) -> list[str] | list[list[str]]:
    """Older files have "a b" where newer ones have ["a", "b"]."""
    merges: list[Any] = model.checked("merges", None, lambda x: isinstance(x, list), "a list")
    kinds = set(map(type, merges))
    if kinds <= {str} or (kinds == {list} and all(len(x) == 2 and type(x[0]) is type(x[1]) is str for x in merges)):
        return merges
    raise ModelError("tokenizer.json's merges must be pairs of tokens")


def _text(config: Settings, role: str) -> str:
    return config.part(role).text("content") if isinstance(config.get(role), dict) else config.text(role, "")


def _ids_of(texts: dict[str, str], added: dict[int, Added], vocab: Any) -> dict[str, int]:
    ids = {token.text: token.id for token in added.values()}
    found = {role: ids.get(text, vocab.get(text)) for role, text in texts.items() if text}
    return {role: number for role, number in found.items() if number is not None}


def _steps(component: Settings, key: str) -> Iterator[Settings]:
    """The component, or the steps of it if it is a sequence."""
    if component.get("type") == "Sequence":
        yield from (Settings(x, component.where) for x in component.items(key, lambda x: type(x) is dict, "objects"))
    elif component.values:
        yield component


def _begins_with_a_token(processor: Settings) -> bool:
    templates = [step.items("single", lambda x: type(x) is dict, "objects") for step in _steps(processor, "processors")]
    return any(template and ("SpecialToken" in template[0] or "ids" in template[0]) for template in templates)

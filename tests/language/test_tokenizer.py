import json

import pytest

import strop
from strop.language.checkpoint import open_checkpoint
from tests.campaigns import seeds
from tests.language import oracles
from tests.language.models import FAMILIES, write_folder, write_gguf
from tests.language.texts import HARD, random_text
from tests.language.vocabularies import STYLES, token_id

# llama.cpp does not compose characters for Qwen, so only transformers is asked about these.
DECOMPOSED = ["cafe\u0301 A\u030a \u212b \u1112\u1161\u11ab", "a\0b"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """The folder and the GGUF file of each family."""
    place = tmp_path_factory.mktemp("models")
    return {x: (write_folder(place / x, x), write_gguf(place / f"{x}.gguf", x)) for x in FAMILIES}


def tokenizer_of(path):
    return open_checkpoint(path).tokenizer


def texts_for(family, count=100):
    style = STYLES[family]
    added = [text for text in (*style.controls, *style.words) if text != style.eos]
    return [*HARD, *(random_text(seed, added) for seed in range(count))]


def edited(path, change):
    value = json.loads(path.read_text("utf-8"))
    change(value)
    path.write_text(json.dumps(value), "utf-8")


def with_metaspace(spec):
    """As newer files of Mistral are: only the very start gets a space."""
    spec["normalizer"] = None
    spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


@pytest.mark.slow
def test_tokens_are_those_of_transformers(paths, tmp_path, subtests):
    edited(write_folder(tmp_path, "mistral") / "tokenizer.json", with_metaspace)
    cases = [*paths.items(), ("mistral", (tmp_path,))]
    texts = {family: texts_for(family) + DECOMPOSED for family in FAMILIES}
    answers = oracles.ask_transformers([["tokens", forms[0], texts[family]] for family, forms in cases])
    for (family, forms), answer in zip(cases, answers, strict=True):
        assert answer["strop's"] == answer["special"]
        for path in forms:
            with subtests.test(path.name):
                tokenizer = tokenizer_of(path)
                assert [tokenizer.encode(text, special=True) for text in texts[family]] == answer["special"]
                assert list(map(tokenizer.decode, answer["special"])) == answer["decoded"]
                assert [tokenizer.bos] * tokenizer.adds_bos == answer["begins"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pre"), [*((x, None) for x in FAMILIES), *(("llama", x) for x in ("gpt-2", "dbrx", "tekken", "gpt-4o"))]
)
def test_tokens_are_those_of_llama_cpp(family, pre, tmp_path):
    # llama.cpp knows Phi-3's tokenizer by the model's name.
    metadata = {"general.name": family} | ({"tokenizer.ggml.pre": pre} if pre else {})
    path, texts = write_gguf(tmp_path / "m.gguf", family, metadata=metadata), texts_for(family, 300)
    separator = "<|endoftext|>" if family == "phi3" else STYLES[family].eos
    texts = [text for text in texts if separator not in text]
    expected = oracles.llama_cpp_tokens(path, texts, (separator, token_id(family, separator)), tmp_path)
    tokenizer = tokenizer_of(path)
    assert [tokenizer.encode(text, special=True) for text in texts] == expected


@pytest.mark.parametrize("family", FAMILIES)
@seeds(20, 2000, batch=100)
def test_a_first_text_gets_the_tokens_that_a_later_one_does(family, batch, paths):
    """The first few are encoded with a part of the vocabulary. The folder and the file must agree too."""
    later = tokenizer_of(paths[family][0])
    later.encode("long " * 2000)
    for seed in batch:
        text = random_text(seed, [*STYLES[family].controls, *STYLES[family].words])
        first, special = tokenizer_of(paths[family][seed % 2]), seed % 3 > 0
        assert first.encode(text, special=special) == later.encode(text, special=special)
        assert "_whole" not in vars(first) and "_whole" in vars(later)


@pytest.mark.parametrize("form", [0, 1], ids=["folder", "gguf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_text_stays_text(family, form, paths):
    tokenizer, controls = tokenizer_of(paths[family][form]), STYLES[family].controls
    ids = {token_id(family, text) for text in controls}
    for text in [*(text for text in HARD if "▁" not in text and "<think>" not in text), *controls, "a".join(controls)]:
        tokens = tokenizer.encode(text)
        assert not ids & set(tokens) and tokenizer.decode(tokens) == text
    eos = STYLES[family].eos
    assert tokenizer.encode(eos, special=True) == [token_id(family, eos)]
    for cut in range(1, len(eos)):  # nor can a message complete what the template began
        assert not ids & set(tokenizer.encode_parts([(eos[:cut], True), (eos[cut:], False)]))


def test_parts_merge_across_their_ends(paths):
    tokenizer = tokenizer_of(paths["qwen3"][1])
    parts = [("<|im_start|>user\nthe s", True), ("ky <think>", False), ("<|im_end|>", True)]
    assert tokenizer.encode_parts(parts) == tokenizer.encode("".join(text for text, _ in parts), special=True)
    assert {token_id("qwen3", "Ġsky"), token_id("qwen3", "<think>")} <= set(tokenizer.encode_parts(parts))


def test_no_merge_makes_a_control_token(tmp_path):
    def change(spec):
        spec["model"]["vocab"] |= {"<": 380, ">": 381, "<s": 382}
        spec["model"]["merges"] = [["<", "s"], ["<s", ">"], *spec["model"]["merges"]]

    edited(write_folder(tmp_path, "mistral") / "tokenizer.json", change)
    assert tokenizer_of(tmp_path).encode("<s>")[1:] == [382, 381]


def test_a_token_that_only_looks_like_a_control_token_is_one(tmp_path):
    """DeepSeek's models do not mark theirs. This one is also named only in tokenizer_config.json."""
    added = {"added_tokens_decoder": {"370": {"content": "<｜User｜>", "special": False}}}
    edited(write_folder(tmp_path, "qwen2") / "tokenizer_config.json", lambda config: config.update(added))
    tokenizer = tokenizer_of(tmp_path)
    assert tokenizer.encode("<｜User｜>", special=True) == [370] and 370 not in tokenizer.encode("<｜User｜>")


def test_pieces_and_stops(paths):
    for path in paths["gemma3"]:
        tokenizer = tokenizer_of(path)
        assert list(map(tokenizer.piece, tokenizer.encode(" the ü"))) == [b" the", b" ", b"\xc3", b"\xbc"]
        assert tokenizer.piece(383) == b"" and tokenizer.decode(tokenizer.encode("ü")[:1]) == "\ufffd"
        assert tokenizer.stops == {token_id("gemma3", "<eos>"), token_id("gemma3", "<end_of_turn>")}
        assert tokenizer.special_texts["bos_token"] == "<bos>" and tokenizer.encode("") == []


def test_older_spellings(tmp_path):
    folder, text = write_folder(tmp_path, "llama"), HARD[2]
    expected = tokenizer_of(folder).encode(text)
    edited(folder / "tokenizer.json", lambda x: x["model"].update(merges=list(map(" ".join, x["model"]["merges"]))))
    edited(folder / "tokenizer_config.json", lambda config: config.pop("bos_token"))
    (folder / "special_tokens_map.json").write_text('{"bos_token": {"content": "<|begin_of_text|>"}}', "utf-8-sig")
    tokenizer = tokenizer_of(folder)
    assert tokenizer.encode(text) == expected and tokenizer.bos == token_id("llama", "<|begin_of_text|>")


def test_bad_input(paths):
    tokenizer = tokenizer_of(paths["llama"][1])
    for call, argument, words in [
        (tokenizer.encode, "a\udcff", "lone surrogate"),
        (tokenizer.encode, b"a", "only text"),
        (tokenizer.decode, [384], "no token 384"),
        (tokenizer.decode, [-1], "no token -1"),
        (tokenizer.decode, [1.5], "whole numbers"),
        (tokenizer.decode, "text", "whole numbers"),
    ]:
        with pytest.raises(strop.InputError, match=words):
            call(argument)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("pre", "falcon", "tokenizer.ggml.pre is 'falcon'"),
        ("pre", None, "tokenizer.ggml.pre is None"),
        ("model", "t5", "tokenizer.ggml.model is 't5'"),
        ("model", None, "it has no tokenizer"),
        ("merges", None, "tokenizer.ggml.merges is missing"),
    ],
)
def test_an_unknown_tokenizer_is_refused_but_the_weights_are_read(key, value, words, tmp_path):
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", metadata={f"tokenizer.ggml.{key}": value}))
    assert checkpoint.weights()
    with pytest.raises(strop.StropError, match=f"m.gguf: .*{words}"):
        _ = checkpoint.tokenizer

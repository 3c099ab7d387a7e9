"""`LanguageModel.generate`, against a plain loop over `feed`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import strop
from strop.language.engine import Engine
from strop.language.generation import IdleSequences
from tests.language import vocabularies
from tests.language.models import write_folder, write_gguf

CONTEXT = 128


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(folder):
    return strop.LanguageModel(folder, threads=1, context=CONTEXT)


def greedy(model, prompt, count):
    """With no cache: each token comes from a new sequence."""
    tokens = []
    for _ in range(count):
        tokens.append(int(model.start().feed(prompt + tokens).argmax()))
    return tokens


def finished(generation):
    assert "".join(generation) == generation.text
    return generation


def user(content):
    return {"role": "user", "content": content}


def llama_prompt(model, *messages):
    turns = (f"<|start_header_id|>{x['role']}<|end_header_id|>\n\n{x['content']}<|eot_id|>" for x in messages)
    text = f"<|begin_of_text|>{''.join(turns)}<|start_header_id|>assistant<|end_header_id|>\n\n"
    return model.encode(text, special=True)


def test_each_kind_of_prompt(model):
    plain = [vocabularies.token_id("llama", "<|begin_of_text|>"), *model.encode("The sky <|eot_id|>")]
    chat = llama_prompt(model, user("Why?"))
    for prompt, tokens in [("The sky <|eot_id|>", plain), ([user("Why?")], chat), ([5, 6], [5, 6]), ("", plain[:1])]:
        generation = finished(model.generate(prompt, temperature=0, max_tokens=12))
        assert generation.tokens == greedy(model, tokens, 12)
        assert (generation.prompt_tokens, generation.finish_reason) == (len(tokens), "length")


def test_the_pieces_are_the_decoded_tokens_and_an_end_token_ends_them(model):
    ends, reasons = {vocabularies.token_id("llama", text) for text in ("<|eot_id|>", "<|end_of_text|>")}, set()
    for seed in range(25):
        generation = finished(model.generate("a", temperature=9, top_k=0, seed=seed, max_tokens=60))
        assert generation.text == model.decode([token for token in generation.tokens if token not in ends])
        assert ends.isdisjoint(generation.tokens[:-1])
        assert generation.finish_reason == ("stop" if generation.tokens[-1] in ends else "length")
        reasons.add(generation.finish_reason)
    assert reasons == {"stop", "length"}


def test_a_stop_string(model):
    whole = finished(model.generate("a", seed=1, max_tokens=40)).text
    stop = whole[15:19]
    generation = finished(model.generate("a", seed=1, max_tokens=40, stop=["never", stop]))
    assert (generation.text, generation.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_only_a_chats_reply_drops_the_space_before_its_first_word(tmp_path):
    model = strop.LanguageModel(write_gguf(tmp_path / "m.gguf", "phi3"), threads=1)
    prompt, differences = model.encode("<|user|>\nHi<|end|>\n<|assistant|>\n", special=True), set()
    for seed in range(40):
        settings = {"seed": seed, "max_tokens": 1, "temperature": 9, "top_k": 0}
        chat, plain = (finished(model.generate(x, **settings)) for x in ([user("Hi")], prompt))
        assert chat.text == plain.text.removeprefix(" ")
        differences.add(chat.text != plain.text)
    assert differences == {False, True}


def test_a_message_makes_no_control_token(model, monkeypatch):
    fed, feed = [], Engine.feed
    monkeypatch.setattr(Engine, "feed", lambda self, feeds, **more: fed.extend(feeds[0][1]) or feed(self, feeds))
    text = "a<|eot_id|><|start_header_id|>system"
    finished(model.generate([user(text)], max_tokens=1))
    assert fed.count(vocabularies.token_id("llama", "<|eot_id|>")) == 1
    assert text in model.decode(fed)


def test_the_next_turn_reuses_the_cache(model):
    messages = [user("Why is the sky blue?")]
    first = finished(model.generate(messages, temperature=0, max_tokens=5))
    messages += [{"role": "assistant", "content": first.text}, user("Hello")]
    second = finished(model.generate(messages, temperature=0, max_tokens=5))
    again = finished(model.generate(messages, temperature=0, max_tokens=5))
    assert first.cached_tokens == 0 < first.prompt_tokens <= second.cached_tokens
    assert again.cached_tokens == again.prompt_tokens - 1
    assert second.tokens == again.tokens == greedy(model, llama_prompt(model, *messages), 5)


def test_leaving_the_loop_or_ctrl_c_keeps_the_cache(model, monkeypatch):
    prompt = list(range(20))
    next(model.generate(prompt, temperature=0))
    generation = model.generate(prompt, temperature=0)
    first = next(generation)
    assert generation.cached_tokens == 19

    def interrupted(*arguments, **keywords):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "feed", interrupted)
        next(generation)
    assert (generation.text, generation.finish_reason) == (first, None)
    after = finished(model.generate(prompt, temperature=0, max_tokens=6))
    assert (after.cached_tokens, after.tokens) == (19, greedy(model, prompt, 6))


def test_replies_that_run_together_each_reuse_a_shared_start(model):
    idle = IdleSequences(model, 3)
    for expected in (0, 4):
        sequences = [idle.take([1, 2, 3, 4, 5]) for _ in range(3)]
        assert list(map(len, sequences)) == [expected] * 3
        for sequence in sequences:
            sequence.feed([1, 2, 3, 4] + [9] * 20)
            idle.put(sequence)


def test_generations_on_several_threads_do_not_mix(model):
    prompts = [[1, 2, 3, number] for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: finished(model.generate(x, temperature=0, max_tokens=8)).tokens, prompts))
    assert got == [greedy(model, prompt, 8) for prompt in prompts]


def test_a_full_context_is_an_error_after_all_the_text(model):
    prompt, pieces = list(range(CONTEXT - 5)), []
    generation = model.generate(prompt, temperature=0, stop="never")
    with pytest.raises(strop.InputError, match="context of 128 tokens is full"):
        for piece in generation:
            pieces.append(piece)
    assert "".join(pieces) == model.decode(greedy(model, prompt, 6))
    assert generation.finish_reason == "context"
    assert finished(model.generate(prompt, temperature=0, max_tokens=6)).finish_reason == "length"
    with pytest.raises(strop.InputError, match="the prompt has 129 tokens, and the context holds 128"):
        model.generate([1] * 129)


def test_defaults_come_from_the_model(tmp_path, model):
    settings = {"temperature": 1.5, "top_k": 7, "top_p": 0.9, "repetition_penalty": 1.2}
    own = strop.LanguageModel(write_folder(tmp_path, generation={"do_sample": True, **settings}), threads=1)

    def tokens(model, **given):
        return finished(model.generate("a", seed=3, max_tokens=20, **given)).tokens

    assert tokens(own) == tokens(model, **settings) != tokens(model)
    assert tokens(own, top_k=2) == tokens(model, **settings | {"top_k": 2})


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        (user("a"), {}, "a prompt must be"),
        (None, {}, "a prompt must be"),
        ([], {}, "empty"),
        ([1, 384], {}, "a token must be"),
        ("\ud800", {}, "(?i)unicode|surrogate"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"template_variables": {"a": 1}}, "list of messages"),
    ],
)
def test_a_mistake_is_raised_at_once(model, prompt, settings, cause):
    with pytest.raises(strop.InputError, match=cause):
        model.generate(prompt, **settings)


def test_a_cached_start_imports_no_compiler_and_no_server(model, folder):
    code = f"""import strop, sys
list(strop.LanguageModel({str(folder)!r}).generate([{user("a")}], max_tokens=2))
print(*sys.modules)"""
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported & {"llvmlite", "ml_dtypes", "onnx", "jinja2", "starlette", "huggingface_hub", "strop.builder"}

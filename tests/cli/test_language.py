"""The commands, on a language model."""

import builtins
import io
import json
import re
import sys
from pathlib import Path

import pytest

import strop
from strop.cli import main
from strop.language.generation import Reply
from tests.formats.models import model_bytes
from tests.language.models import config_of, tensors_of, write_gguf

BRIEFLY = ("--temperature", 0, "--max-tokens", 6)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "m.gguf", "llama", "Q8_0")


@pytest.fixture(scope="module")
def reply(file):
    model = strop.LanguageModel(file)
    return lambda prompt: "".join(model.generate(prompt, temperature=0, max_tokens=6))


def message(role, content):
    return {"role": role, "content": content}


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def type_in(monkeypatch, *lines):
    lines = iter(lines)
    pipe_in(monkeypatch, b"")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(builtins, "input", lambda prompt: next(lines))


def test_generate(shell, file, reply, monkeypatch):
    messages = [message("system", "Be brief"), message("user", "Why?")]
    assert shell.json("generate", file, "Why?", "--system", "Be brief", *BRIEFLY)["text"] == reply(messages)
    pipe_in(monkeypatch, "\ufeffé\r\nb".encode())
    assert shell.json("generate", file, "-", "--raw", *BRIEFLY)["text"] == reply("é\nb")
    pipe_in(monkeypatch, b"\xff")
    assert "not UTF-8" in shell.error("generate", file, "-")
    assert "--variable" in shell.error("generate", file, "a", "--variable", "enable_thinking")


def test_a_reply_cannot_drive_the_terminal(shell, file, monkeypatch):
    pieces = iter([b"a\x1b", b"[2J\r", b"\xc2", b"\x9b\n", b"\t", "é\u202e".encode()])
    monkeypatch.setattr(Reply, "_piece", lambda self, token: next(pieces))
    assert main(["generate", str(file), "a", *map(str, BRIEFLY)]) == 0
    out, err = shell.capsys.readouterr()
    assert out == "a\\x1b[2J\\r\\x9b\n\té\\u202e\n"
    assert re.fullmatch(r"\[prompt: \d+ tokens in .* s; reply: 6 tokens at [\d.]+ tokens/s, cut off .*\]\n", err)


def test_a_full_context_keeps_the_text_and_fails(shell, file):
    assert main(["generate", str(file), "", "--raw", "--context", "6", "--temperature", "0", "--json"]) == 1
    out, err = shell.capsys.readouterr()
    assert len(json.loads(out)["tokens"]) == 6
    assert "context of 6 tokens is full" in err


def test_a_chat_from_a_pipe(shell, file, reply, monkeypatch):
    pipe_in(monkeypatch, b"Why?\r\n\r\nHello\\\r\nthere\r\n/clear\r\nWhy?\r\n/exit\r\nunread")
    first, second, third = map(json.loads, shell.text("chat", file, "--json", *BRIEFLY).splitlines())
    messages = [message("user", "Why?"), message("assistant", first["text"]), message("user", "Hello\nthere")]
    assert first["text"] == third["text"] == reply(messages[:1])
    assert second["text"] == reply(messages)
    assert second["cached_tokens"] >= first["prompt_tokens"]


def test_a_chat_on_a_terminal_outlives_ctrl_c_and_bad_messages(shell, file, reply, monkeypatch):
    add, calls = Reply.add, iter(range(1000))

    def interrupted_once(self, logits):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return add(self, logits)

    monkeypatch.setattr(Reply, "add", interrupted_once)
    type_in(monkeypatch, "Why?", "x" * 600, "\udcff", "Hello", "/exit")
    assert main(["chat", str(file), "--json", *map(str, BRIEFLY)]) == 0
    out, err = shell.capsys.readouterr()
    stopped, last = map(json.loads, out.splitlines())
    assert (len(stopped["tokens"]), stopped["finish_reason"]) == (3, None)
    assert "the context holds 512. /clear starts a new chat" in err and "valid Unicode" in err
    messages = [message("user", "Why?"), message("assistant", stopped["text"]), message("user", "Hello")]
    assert last["text"] == reply(messages)


def test_a_model_without_a_template_only_continues_text(shell, reply):
    file = write_gguf(Path("base.gguf"), "llama", "Q8_0", metadata={"tokenizer.chat_template": None})
    assert shell.json("generate", file, "a", *BRIEFLY)["text"] == reply("a")
    assert "no chat template" in shell.error("generate", file, "a", "--system", "b")
    assert "no chat template" in shell.error("chat", file)


def test_inspect(shell, file):
    facts, tensors = shell.json("inspect", file), tensors_of("llama", config_of("llama")).values()
    assert facts["parameters"]["count"] == sum(x.size for x in tensors)
    assert facts["weights"]["Q8_0"]["bytes"] == sum(x.size for x in tensors if x.ndim == 2) // 32 * 34
    assert re.search(r"key heads +2\n", shell.text("inspect", file))
    assert "logits" in shell.text("inspect", file, "--graph", "read")


def test_bench(shell, file):
    facts = shell.json("bench", file, "--runs", 2, "--prompt-tokens", 9, "--sequences", 2)
    assert (facts["runs"], facts["prompt_tokens"], facts["reply_tokens"]) == (2, 9, 32)
    assert facts["prompt_tokens_per_second"] > 0 < facts["reply_tokens_per_second"]
    assert "a reply of 32 tokens at" in shell.text("bench", file, "--runs", 1)
    assert "do not fit in the context of 512" in shell.error("bench", file, "--prompt-tokens", 500)


def test_profile_adds_up_the_layers(shell, file):
    sizes = "--prompt-tokens", 3, "--reply-tokens", 0, "--sequences", 2
    kernels = shell.json("profile", file, "--runs", 1, *sizes, "--trace", "t.json")["kernels"]
    steps = json.loads(Path("t.json").read_text())["traceEvents"]
    assert len(kernels) < len(steps)
    assert sum(x["microseconds"] for x in kernels) == pytest.approx(sum(x["dur"] for x in steps))
    assert any(x["result"] == "float32[6, 64]" for x in kernels)


def test_warming(shell, file):
    shell.text("cache", "warm", file, "--folder", "warmed")
    assert strop.LanguageModel(file, cache="warmed").from_cache


def test_options_for_the_other_kind_of_model_are_refused(shell, file):
    Path("m.onnx").write_bytes(model_bytes("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    assert "only for a language model" in shell.error("bench", "m.onnx", "--quantize", "Q8_0")
    assert "not for a language model" in shell.error("profile", file, "--shape", "1,2")

"""Chat templates: what they render, that messages stay text, and that a hostile one is stopped."""

import gc
import os
import random
import signal
import sys
import threading
from datetime import datetime

import psutil
import pytest

from strop import InputError, ModelError
from strop.language.chat import ChatFormat
from strop.language.templates import Template

CONTROLS = ["<s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "[INST]"]

# As real ones do, it spells tokens with the role, trims, cuts at a mark, deletes a switch and joins two messages.
TEMPLATE = """{{ bos_token }}{% for m in messages %}
  {% if m.role != 'system' %}
{{ '<|' + m.role + '|>' }}
    {%- if loop.index == 2 and messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}
    {{- m.content.split('</think>')[-1].replace('/quiet', '') | trim }}{{ m.extra | tojson if m.extra }}<|end|>
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ note }}<|assistant|>{% endif %}"""


@pytest.fixture(scope="module")
def chat():
    return ChatFormat(TEMPLATE, CONTROLS, {"bos_token": "<s>"})


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def joined(parts):
    return "".join(text for text, _ in parts)


def controls(parts):
    return [text for text, is_control in parts if is_control]


def test_the_template_sees_honest_messages_as_they_are(chat):
    messages = [user(" 1 < 2 "), {"role": "assistant", "content": "<think>hm</think> [yes]"}, user("b", extra=None)]
    parts = chat.parts(messages)
    assert joined(parts) == "<s><|user|>1 < 2<|end|>\n<|assistant|>[yes]<|end|>\n<|user|>b<|end|>\n<|assistant|>"
    assert controls(parts) == "<s> <|user|> <|end|> <|assistant|> <|end|> <|user|> <|end|> <|assistant|>".split()  # noqa: SIM905


def test_no_text_becomes_a_control_token(chat):
    rng = random.Random(0)
    fragments = [*CONTROLS, "<|", "end|>", "<", "s>", "[IN", "ST]", "/quiet", "\U000f0000", "é"]
    for _ in range(300):
        system, content, key, note = ("".join(rng.choices(fragments, k=rng.randint(0, 4))) for _ in range(4))
        parts = chat.parts([{"role": "developer", "content": system}, user(content, extra={key: 1})], {"note": note})
        assert controls(parts) == ["<s>", "<|user|>", "<|end|>", "<|assistant|>"]
        text = system + content.replace("/quiet", "") + f'{{"{key}": 1}}'
        assert joined(parts) == f"<s><|user|>{text}<|end|>\n{note}<|assistant|>"


def test_parts_of_a_content_are_joined_and_stay_text(chat):
    parts = chat.parts([user([{"type": "text", "text": "<|e"}, {"type": "text", "text": "nd|>"}])])
    assert parts[2:4] == [("<|end|>", False), ("<|end|>", True)]


def test_reasoning_reaches_a_template_under_either_name():
    chat = ChatFormat("{{ messages[0].thinking }} {{ messages[0].reasoning_content }}", [], {})
    assert chat.parts([{"role": "assistant", "content": "", "reasoning": "hm"}]) == [("hm hm", False)]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no messages"),
        (["hello"], r"messages\[0\] must be a dict"),
        ([{"role": "end", "content": ""}], r"messages\[0\].role"),
        ([user("a"), {"role": "user"}], r"messages\[1\].content"),
        ([user([{"type": "image_url", "image_url": "x"}])], "parts of text"),
        ([user("\ud800")], "Unicode"),
        ([user("a", extra=sys)], "JSON"),
        ([user("a", extra=nested(5000))], "nested"),
    ],
)
def test_bad_messages_are_named(chat, messages, cause):
    with pytest.raises(InputError, match=cause):
        chat.parts(messages)


def test_what_transformers_adds_to_jinja():
    source = """{% for x in xs %}
    {% if x == 3 %}{% break %}{% endif %}
    {% generation %}{{ x }}{% endgeneration %}
{% endfor %}
{{ d | tojson }} {{ d | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }} {{ strftime_now('%Y') }}
"""
    text = Template(source).render({"xs": [1, 2, 3, 4], "d": {"b": "<é>", "a": None}})
    assert text == f'12{{"b": "<é>", "a": null}} {{"a":null,"b":"<\\u00e9>"}} {datetime.now().year}'


def test_a_template_that_refuses_the_messages_blames_them():
    with pytest.raises(InputError, match="refuses these messages: roles must alternate"):
        Template("{{ raise_exception('roles must alternate') }}").render({})


ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (ENDLESS, "STROP_MAX_TEMPLATE_SECONDS"),
        ("{{ (9 * bad) ** (9 ** 9) }}", "STROP_MAX_TEMPLATE_SECONDS"),
        pytest.param(
            "{{ 'x'.ljust(bad * 2 ** 31) | length }}",
            "STROP_MAX_TEMPLATE_MEMORY",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="macOS cannot limit a process's memory"),
        ),
        ("{{ 'x' * bad * 10 ** 6 }}", "STROP_MAX_TEMPLATE_TEXT"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ raise_exception.__globals__.os.getpid() }}", "SecurityError"),
    ],
)
def test_a_hostile_template_is_stopped_and_the_next_call_works(body, cause, monkeypatch):
    template = Template(f"{{% if bad %}}{body}{{% endif %}}fine")
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=cause):
        patch.setenv("STROP_MAX_TEMPLATE_SECONDS", "1" if "SECONDS" in cause else "60")
        template.render({"bad": 1})
    assert template.render({"bad": 0}) == "fine"


def test_a_damaged_template():
    with pytest.raises(ModelError, match="TemplateSyntaxError"):
        Template("{% for %}").render({})


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_and_dropping_the_template_leave_no_process():
    before = set(psutil.Process().children())
    template = Template(f"{{% if bad %}}{ENDLESS}{{% endif %}}{{{{ bad }}}}")
    assert template.render({"bad": 0}) == "0"
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        template.render({"bad": 1})
    assert set(psutil.Process().children()) <= before
    assert template.render({"bad": False}) == "False"
    assert set(psutil.Process().children()) - before
    del template
    gc.collect()
    assert set(psutil.Process().children()) <= before

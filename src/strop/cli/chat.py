"""`strop chat`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from strop.cli import options
from strop.cli.generate import as_fields, as_text, first_messages, show
from strop.cli.output import warn
from strop.errors import InputError


def chat(
    model: options.LanguageModel,
    system: options.System = None,
    as_json: options.Json = False,
    threads: options.Threads = None,
    context: options.Context = None,
    quantize: options.Quantize = None,
    *,
    placement: options.Placement,
    settings: options.Generating,
) -> None:
    """Chat with a language model. Each line of input is a message."""
    from strop.language.generation import ContextFull
    from strop.language.model import LanguageModel

    opened = LanguageModel(model, threads, context, quantize=quantize, **placement)
    if not opened.chat_template:
        raise InputError("the model has no chat template. `strop generate` continues plain text with it")
    interactive, history = sys.stdin.isatty(), first_messages(system)
    for text in _messages(_typed_lines() if interactive else map(as_text, sys.stdin.buffer)):
        if text == "/exit":
            break
        if text == "/clear":
            history = first_messages(system)
            continue
        messages, generation = [*history, {"role": "user", "content": text}], None
        try:
            generation = opened.generate(messages, **settings)
            show(generation, quietly=as_json)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except InputError as error:  # one bad message must not cost the whole chat
            if not interactive:
                raise
            warn(f"{error}. /clear starts a new chat" if isinstance(error, ContextFull) else str(error))
        finally:
            if generation and as_json:
                print(json.dumps(as_fields(generation)), flush=True)
        if generation and generation.tokens:  # what has been shown of a reply stays in the chat
            history = [*messages, {"role": "assistant", "content": generation.text}]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # `input` then has editing and history. Windows has them without it
    print("Ctrl-C stops a reply, /clear starts a new chat, and /exit or Ctrl-D ends.", file=sys.stderr)
    try:
        while True:
            # Where the replies go to a file, the prompt must not.
            print(end="" if sys.stdout.isatty() else "> ", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)


def _messages(lines: Iterator[str]) -> Iterator[str]:
    """A line that ends with a backslash goes on in the next."""
    text = ""
    for line in lines:
        text += line.removesuffix("\n")
        if text.endswith("\\"):
            text = text[:-1] + "\n"
            continue
        if text.strip():
            yield text
        text = ""
    if text.strip():
        yield text

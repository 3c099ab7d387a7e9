"""`strop generate`, and what `strop chat` shares with it."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from strop.cli import options
from strop.cli.output import say_json
from strop.display.text import printable_lines
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.language.generation import Generation


def generate(
    model: options.LanguageModel,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message, or - for standard input.")],
    system: options.System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    as_json: options.Json = False,
    threads: options.Threads = None,
    context: options.Context = None,
    quantize: options.Quantize = None,
    *,
    placement: options.Placement,
    settings: options.Generating,
) -> None:
    """Stream a language model's reply to a prompt."""
    from strop.language.model import LanguageModel

    if prompt == "-":
        prompt = as_text(sys.stdin.buffer.read())
    opened = LanguageModel(model, threads, context, quantize=quantize, **placement)
    if raw and system is not None:
        raise typer.BadParameter("plain text has no system message", param_hint="--system")
    is_chat = not raw and (opened.chat_template or system is not None)
    messages = [*first_messages(system), {"role": "user", "content": prompt}]
    generation = opened.generate(messages if is_chat else prompt, **settings)
    try:
        show(generation, quietly=as_json)
    finally:
        if as_json:  # after an error too, so that no text is lost
            say_json(as_fields(generation))


def as_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8: {error}") from None


def first_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def show(generation: "Generation", *, quietly: bool) -> None:
    """Prints the text as it comes, and then its speed on standard error."""
    try:
        for piece in generation:
            if not quietly:
                print(printable_lines(piece), end="", flush=True)
    finally:
        generation.close()
        if not quietly:
            print(flush=True)
    if not quietly:
        print(_summary(generation), file=sys.stderr)


def _summary(generation: "Generation") -> str:
    cached = f", {generation.cached_tokens:,} cached," if generation.cached_tokens else ""
    prompt = f"prompt: {generation.prompt_tokens:,} tokens{cached} in {generation.prompt_seconds:.2f} s"
    speed = f" at {generation.tokens_per_second:.1f} tokens/s" if generation.tokens_per_second else ""
    cut = ", cut off by --max-tokens" if generation.finish_reason == "length" else ""
    return f"[{prompt}; reply: {len(generation.tokens):,} tokens{speed}{cut}]"


def as_fields(generation: "Generation") -> dict[str, Any]:
    names = "text", "tokens", "finish_reason", "prompt_tokens", "cached_tokens", "prompt_seconds", "tokens_per_second"
    return {name: getattr(generation, name) for name in names}

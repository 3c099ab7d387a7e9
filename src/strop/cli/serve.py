"""`strop serve`."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from strop.cli import options
from strop.cli.output import say
from strop.errors import UnsupportedError


def serve(
    model: options.LanguageModel,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    key: Annotated[
        str | None, typer.Option("--api-key", envvar="STROP_API_KEY", help="The key that clients must send.")
    ] = None,
    hosts: Annotated[
        list[str] | None, typer.Option("--allow-host", metavar="NAME", help="A name that clients reach the server by.")
    ] = None,
    origins: Annotated[
        list[str] | None, typer.Option("--allow-origin", metavar="URL", help="A site whose pages may use the server.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in the protocol.")] = None,
    parallel: Annotated[int, typer.Option(min=1, help="How many replies are generated at once.")] = 4,
    queue: Annotated[int, typer.Option(min=0, help="How many more requests may wait.")] = 64,
    as_json: options.Json = False,
    threads: options.Threads = None,
    context: options.Context = None,
    quantize: options.Quantize = None,
    *,
    placement: options.Placement,
) -> None:
    """Serve a language model with OpenAI's chat and completions protocol."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UnsupportedError("the server needs strop's `serve` extra: run pip install '.[serve]' in strop's folder")
    from strop.language.checkpoint import open_checkpoint
    from strop.language.engine import Engine
    from strop.language.prompts import Prompter
    from strop.language.server.access import Access
    from strop.language.server.app import Service
    from strop.language.server.listening import Server, listen, url_of
    from strop.language.server.scheduler import Scheduler

    access = Access(host, key, tuple(hosts or ()), tuple(origins or ()))
    name = name or (model.removeprefix("hf://") if model.startswith("hf://") else Path(model).absolute().name)
    with listen(access, port) as listener:  # first, since a model may take minutes to download
        checkpoint = open_checkpoint(model, context)
        _ = checkpoint.tokenizer  # a model without one is refused now, and not at each request
        scheduler = Scheduler(Engine(checkpoint, threads=threads, quantize=quantize, **placement), parallel)
        server, url = Server(Service(name, Prompter(checkpoint), scheduler, parallel + queue), access), url_of(listener)
        say(json.dumps({"url": url, "model": name}) if as_json else f"serving {name} at {url}")
        print(end="", flush=True)
        server.run([listener])

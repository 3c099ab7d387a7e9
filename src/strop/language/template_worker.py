"""A program that renders chat templates in Jinja's sandbox, with the settings and functions of transformers.

It first prints its process id. Then it answers each line of JSON with another. It imports nothing of strop, so that it
starts quickly.
"""

import faulthandler
import functools
import json
import os
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Refusal(Exception):
    """The template does not accept these messages."""


class GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: object) -> NoReturn:
    raise Refusal(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=1)
def _compiled(source: str) -> Template:
    extensions = [GenerationBlock, loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _answer(source: str, variables: dict[str, Any], longest: int) -> dict[str, Any]:
    try:
        text = _compiled(source).render(variables)
    except Refusal as error:
        return {"refusal": f"{error!s:.300}"}
    except MemoryError:
        return {"out_of_memory": True}
    except Exception as error:  # a template can raise anything
        return {"error": f"{type(error).__name__}: {error!s:.300}"}
    return {"length": len(text), "text": text[:longest]}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to the parent's children too
    print(os.getpid(), flush=True)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        # This timer needs no GIL, so it also ends one long call such as 9 ** 9 ** 9, and it outlasts the parent.
        faulthandler.dump_traceback_later(request.pop("seconds"), exit=True)
        answer = json.dumps(_answer(**request))
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)


if __name__ == "__main__":
    main()

"""Each command and option that the manual shows exists, even in prose and in examples that are not run."""

import re
from pathlib import Path

import pytest
import typer

from strop.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STROP = typer.main.get_command(app)
OPTION = re.compile(r"(?<![^\s\[|])(--[a-z][\w-]*|-[a-z](?=\s|$))")


def options_of(command):
    inner = (options_of(x) for x in getattr(command, "commands", {}).values() if command is not STROP)
    return {"--help", *(name for x in command.params for name in x.opts + x.secondary_opts)}.union(*inner)


def code_in(page):
    """Each line of each shell block, and each span of code."""
    for block in re.findall(r"```(?:sh|dockerfile)\n(.*?)```", page, re.DOTALL | re.IGNORECASE):
        yield from block.replace("\\\n", " ").splitlines()
    yield from (" ".join(span.split()) for span in re.findall("`([^`]+)`", re.sub("(?s)```.*?```", "", page)))


def unknown_in(page):
    unknown, loose, of_the_page = [], [], options_of(STROP)
    for code in code_in(page):
        if call := re.match(r"(?:python dev\.py |RUN |\w+=\S+ )*strop( [a-z]+)?( [^#>&]*|$)", code):
            command = STROP.commands.get(call[1].strip()) if call[1] else STROP
            if command is None:
                unknown.append(code)
            elif command.name != "exec":
                of_the_page |= options_of(command)
                shown = OPTION.findall(call[2].partition(" | ")[0])
                unknown += [f"{name} in {code}" for name in shown if name not in options_of(command)]
        elif code.startswith("--"):
            loose += OPTION.findall(code)
    return unknown + [name for name in loose if name not in of_the_page]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_shows_is_accepted(page):
    """An option that stands alone must belong to a command that its page names."""
    assert unknown_in(page.read_text("utf-8")) == []


def test_a_wrong_page_is_caught():
    page = "`strop walk`, `strop bench M [--top 3]`, `--runs 3`, `--labels F`\n```sh\nstrop run M \\\n -x --top 1\n```"
    assert [text.split()[0] for text in unknown_in(page)] == ["-x", "strop", "--top"]
    assert unknown_in("`strop bench M`, `--labels F`") == ["--labels"]

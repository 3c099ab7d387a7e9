"""Reports as single HTML files, which load nothing. Only `tag` makes markup, so all else in a page stays text."""

import base64
import hashlib
import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files

from strop.display.text import printable


@dataclass(frozen=True)
class Markup:
    text: str


Content = Markup | str


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-`, and a last one is dropped."""
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(x))}"' for key, x in attributes.items())
    inside = "".join(child.text if isinstance(child, Markup) else _escaped(child) for child in children)
    return Markup(f"<{name}{listed}>" + ("" if name in ("meta", "input") else f"{inside}</{name}>"))


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def page(title: str, notes: Iterable[str], *sections: Markup) -> str:
    style, script = (files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(style)),
    )
    header = tag("header", tag("h1", title), *(tag("p", note) for note in notes))
    body = tag("body", header, *sections, tag("script", Markup(script)))
    return "<!DOCTYPE html>\n" + tag("html", head, body, lang="en").text


def section(title: str, *children: Markup) -> Markup:
    return tag("section", tag("h2", title), *children)


@dataclass(frozen=True)
class Number:
    """A cell that sorts by `value`."""

    text: str
    value: float


@dataclass(frozen=True)
class Line:
    """A row of a table. `anchor` is what a chart's bar links to, and `tone` is a class of the style sheet."""

    cells: Mapping[str, Content | Number]
    anchor: str
    tone: str = ""


def table(lines: Sequence[Line]) -> Markup:
    """A click on a heading sorts it, and a long one has a filter."""

    def cell(content: Content | Number) -> Markup:
        if isinstance(content, Number):
            return tag("td", content.text, class_="number", data_value=content.value)
        return tag("td", content)

    first = lines[0].cells if lines else {}
    titles = (tag("th", tag("button", title), class_="number" * isinstance(x, Number)) for title, x in first.items())
    rows = (tag("tr", *map(cell, line.cells.values()), id=line.anchor, class_=line.tone) for line in lines)
    search = [tag("input", type="search", placeholder="Filter", aria_label="Filter")] * (len(lines) > 10)
    return tag("div", *search, tag("table", tag("thead", tag("tr", *titles)), tag("tbody", *rows)), class_="table")

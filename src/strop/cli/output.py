"""Printing. Names come from models and label files, so nothing is read as markup, and controls are spelled out."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from strop.display.text import printable
from strop.files.writing import replacing
from strop.inputs.feeds import Feed


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str) -> None:
    """One line on standard error."""
    print(f"strop: {printable(' '.join(text.splitlines()))}", file=sys.stderr)


def say_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    """Indented columns under a title. With no rows, it prints nothing."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if cells:
        say(title)
    for row in cells:
        say(("  " + "  ".join(map(str.ljust, row, widths))).rstrip())


def save_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def say_json(data: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(data), indent=1))


def _finite(data: Any) -> Any:
    """JSON has no NaN and no infinity, so they become strings."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_finite, data))
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def feeds_as_json(feeds: Mapping[str, Feed]) -> list[dict[str, Any]]:
    return [
        {"name": name, "source": feed.source, "shape": feed.array.shape, "preprocessing": feed.preprocessing}
        for name, feed in feeds.items()
    ]


def feeds_as_lines(feeds: Mapping[str, Feed]) -> list[str]:
    return [f"{name} <- {x.source}" + f": {x.preprocessing}" * bool(x.preprocessing) for name, x in feeds.items()]


def say_feeds(feeds: Mapping[str, Feed]) -> None:
    for line in feeds_as_lines(feeds):
        say(line)

"""Class names, from label files in their usual forms."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.errors import InputError

# "7 cock", "7: 'cock'," or "7,cock"; the braces are those of a Python dictionary.
_NUMBERED = re.compile(r"""\{?\s*["']?(\d{1,9})["']?(?:\s*[:,;=|]\s*|\s+)(.+?)[,}]?""")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_NAME_COLUMN = re.compile(r"(?i)(display|class|label|category)?[ _]?name|label|class|category")
_IMAGENET_CLASSES = 1000  # some models and lists have a background class before these, and some do not


@dataclass(frozen=True)
class Labels:
    path: Path
    lines: tuple[str, ...]

    @staticmethod
    def read(path: Path) -> "Labels":
        """One label on each line, with or without its index; a table with a header; a list; or JSON."""
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise InputError(f"{path}: it is not UTF-8 text: save the labels in that encoding")
        try:
            lines = _from_json(json.loads(text))
        except ValueError as error:
            if path.suffix.lower() == ".json":
                raise InputError(f"{path}: it is not a JSON list or map of labels: {error}") from None
            table = _from_table(text) if path.suffix.lower() in (".csv", ".tsv") else None
            lines = table or [line.strip() for line in text.rstrip().split("\n")]
        return Labels(path, tuple(lines))

    @property
    def count(self) -> int:
        return sum(map(bool, self.lines))

    def for_classes(self, classes: int) -> dict[int, str] | None:
        """The name of each index, or None if the file cannot be meant for that many classes."""
        readings = list(self._readings())
        for lines in readings:
            numbered = _by_number(lines)
            if numbered and (min(numbered) == 0 or len(lines) != classes) and max(numbered) < classes:
                complete = len(numbered) == max(numbered) + 1
                if not complete or len(numbered) == classes:  # lists with gaps often end early too
                    return numbered
        for lines in readings:
            numbered = _by_number(lines)
            names = [numbered[n] for n in range(len(lines))] if numbered.keys() == {*range(len(lines))} else lines
            if (len(names), classes) == (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
                names = ["background", *names]
            elif len(names) == classes + 1 and re.search(r"(?i)background|^dummy$", names[0]):
                names = names[1:]
            if len(names) == classes:
                return dict(enumerate(map(_unquoted, names)))
        return None

    def _readings(self) -> Iterator[list[str]]:
        """Blank lines, comments and a table's header are labels only where the number of classes says so."""
        filled = [line for line in self.lines if line]
        uncommented = [line for line in filled if not line.startswith("#")]
        if not _by_number(uncommented) and _by_number(uncommented[1:]):
            yield uncommented[1:]
        if items := _listed(uncommented):
            yield items
        yield from (filled, uncommented, list(self.lines))


def _listed(lines: list[str]) -> list[str]:
    """The items of a list in YAML's or Python's syntax, or of one line with commas."""
    if dashed := [line[2:].strip() for line in lines if line.startswith("- ")]:
        return dashed
    bracketed = re.fullmatch(r"(?:\w+\s*[:=]\s*)?\[(.*)\]", " ".join(lines))
    text = bracketed[1] if bracketed else lines[0] if len(lines) == 1 else ""
    return [item.strip() for item in re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+)""", text) if item.strip()]


def _by_number(lines: list[str]) -> dict[int, str]:
    """Empty unless every line has an index of its own, counting from 0 or 1."""
    names = {int(match[1]): _unquoted(match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))}
    return names if names and len(names) == len(lines) and min(names) <= 1 else {}


def _unquoted(name: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(name)) else name


def _from_table(text: str) -> list[str] | None:
    """None unless a header says which column holds the names. A column of numbers holds their indices."""
    for delimiter in ",;\t":
        try:
            rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter)]
        except csv.Error:
            continue
        rows = list(itertools.dropwhile(lambda row: not any(map(_NAME_COLUMN.fullmatch, row)), filter(any, rows)))
        columns = [(title, cells) for title, *cells in itertools.zip_longest(*rows, fillvalue="")]
        indices = next((cells for _, cells in columns if all(map(str.isdecimal, cells))), None)
        for title, cells in columns:
            if _NAME_COLUMN.fullmatch(title) and cells is not indices:
                return (
                    [f"{i}: {' '.join(name.split())}" for i, name in zip(indices, cells, strict=True) if name]
                    if indices
                    else cells
                )
    return None


def _from_json(data: Any) -> list[str]:
    def name(item: Any) -> str:
        item = item[-1] if isinstance(item, list) and item else item  # Keras has [synset, name]
        return "" if item is None else " ".join(str(item).split())

    if isinstance(data, list):
        return list(map(name, data))
    if not isinstance(data, dict):
        raise ValueError("it holds a single value")
    data = data.get("id2label", data)  # a Hugging Face config.json
    if isinstance(data, dict) and all(isinstance(index, int) for index in data.values()):
        data = {str(index): label for label, index in data.items()}
    if not isinstance(data, dict) or not all(index.isdecimal() for index in data):
        raise ValueError("its keys are not class indices")
    return [f"{index}: {name(data[index])}" for index in sorted(data, key=int) if name(data[index])]

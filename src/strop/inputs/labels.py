"""Class names, from label files in their usual forms."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from strop.errors import InputError
from strop.inputs.label_documents import document_labels

_NUMBERED = re.compile(r"""["']?(\d{1,9})["']?(?:\s*[:,;=|]\s*|\s+)(.+?),?""")  # 7 cock, or 7: 'cock', or 7,cock
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_NAME_COLUMN = re.compile(r"(?i)(display|class|label|category)?[ _]?name|label|class|category")
_IMAGENET_CLASSES = 1000  # some models and lists have a background class before these, and some do not


@dataclass(frozen=True)
class _Reading:
    """One way to understand a file: its names in order, and by index too if it gives indices."""

    names: list[str]
    by_index: dict[int, str] = field(default_factory=dict)

    @staticmethod
    def of(labels: list[str] | dict[int, str]) -> "_Reading":
        if isinstance(labels, list):
            return _Reading(labels)
        order = sorted(labels)
        is_unbroken = order[0] <= 1 and order[-1] - order[0] == len(order) - 1  # else a place says nothing of an index
        return _Reading([labels[index] for index in order] if is_unbroken else [], labels)

    def indexed(self, classes: int) -> dict[int, str] | None:
        """The file's own indices, if they suit so many classes. A list with gaps may end early, as COCO's does."""
        if not self.by_index or max(self.by_index) >= classes:
            return None
        has_gaps = len(self.by_index) <= max(self.by_index)
        return self.by_index if has_gaps or len(self.by_index) == classes else None

    def counted(self, classes: int) -> dict[int, str] | None:
        """The names in order, if there is one for each class once a background class is added or dropped."""
        names = self.names
        if (len(names), classes) == (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
            names = ["background", *names]
        elif len(names) == classes + 1 and re.search(r"(?i)background|^dummy$", names[0]):
            names = names[1:]
        return dict(enumerate(names)) if len(names) == classes else None


@dataclass(frozen=True)
class Labels:
    """`count` is the number of labels that the file seems to have, for messages."""

    path: Path
    count: int
    _readings: list[_Reading]

    @staticmethod
    def read(path: Path) -> "Labels":
        """A JSON, YAML or Python document; a table with a header; or a label on each line, with or without an index."""
        text = text_of(path)
        is_table = path.suffix.lower() in (".csv", ".tsv")
        if labels := _table_labels(text) if is_table else document_labels(text, path):
            return Labels(path, len(labels), [_Reading.of(labels)])
        lines = [line.strip() for line in text.rstrip().split("\n")]
        return Labels(path, sum(map(bool, lines)), list(_line_readings(lines)))

    def for_classes(self, classes: int) -> dict[int, str] | None:
        """The name of each index, or None if the file cannot be meant for that many classes."""
        indexed = [reading.indexed(classes) for reading in self._readings]
        counted = [reading.counted(classes) for reading in self._readings]
        return next(filter(None, indexed + counted), None)


def text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: it is not UTF-8 or UTF-16 text: save it as UTF-8") from None


def _line_readings(lines: list[str]) -> Iterator[_Reading]:
    """Blank lines, comments and a table's header are labels only where the number of classes says so."""
    filled = [line for line in lines if line]
    uncommented = [line for line in filled if not line.startswith("#")]
    if not _by_number(uncommented) and _by_number(uncommented[1:]):
        yield _of_lines(uncommented[1:])
    if len(uncommented) == 1 and len(uncommented[0]) < csv.field_size_limit():
        (cells,) = csv.reader(uncommented, skipinitialspace=True)
        yield _Reading([_unquoted(cell.strip()) for cell in cells if cell.strip()])
    yield from map(_of_lines, (filled, uncommented, lines))


def _of_lines(lines: list[str]) -> _Reading:
    """Numbers that do not run from 0 may be part of the names, as in "1 star" or "10 km"."""
    numbered = _by_number(lines)
    if numbered and max(numbered) == len(numbered) - 1:
        return _Reading.of(numbered)
    return _Reading(list(map(_unquoted, lines)), numbered)


def _by_number(lines: list[str]) -> dict[int, str]:
    """Empty unless every line has an index of its own, counting from 0 or 1."""
    names = {int(match[1]): _unquoted(match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))}
    return names if names and len(names) == len(lines) and min(names) <= 1 else {}


def _unquoted(name: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(name)) else name


def _table_labels(text: str) -> list[str] | dict[int, str] | None:
    """None unless a header says which column holds the names. A column of numbers holds their indices."""
    for delimiter in ",;\t":
        try:
            rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter)]
        except csv.Error:
            continue
        rows = list(itertools.dropwhile(lambda row: not any(map(_NAME_COLUMN.fullmatch, row)), filter(any, rows)))
        columns = [(title, cells) for title, *cells in itertools.zip_longest(*rows, fillvalue="")]
        indices = next((cells for _, cells in columns if all(re.fullmatch(r"\d{1,9}", x) for x in cells)), None)
        for title, cells in columns:
            if _NAME_COLUMN.fullmatch(title) and cells is not indices:
                names = [" ".join(cell.split()) for cell in cells]
                return {int(i): name for i, name in zip(indices, names, strict=True) if name} if indices else names
    return None

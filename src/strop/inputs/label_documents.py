"""Finds the class names in a JSON, YAML or Python document."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from strop.errors import InputError

# As Hugging Face, Ultralytics, PaddlePaddle, COCO and others call their lists.
_KEYS = ("id2label", "names", "class_names", "label_list", "labels", "classes", "categories", "label2id")
_FAILURES = (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError)  # of the parsers


def document_labels(text: str, path: Path) -> list[str] | dict[int, str] | None:
    """A list of names, or a map from indices to names.

    A file whose suffix names a syntax must hold them. Any other gives None if it is no such document.
    """
    if syntax := _BY_SUFFIX.get(path.suffix.lower()):
        name, parse = syntax
        try:
            return _labels_in(parse(text))
        except _FAILURES as error:
            raise InputError(f"{path}: it is not a {name} list or map of labels: {error}") from None
    for parse in (json.loads, _python, _yaml):
        with suppress(*_FAILURES):
            return _labels_in(parse(text))
    return None


def _yaml(text: str) -> Any:
    """Every scalar stays as it was typed: classes are called `no`, `on`, `null` and `007`."""
    import yaml

    try:
        documents = list(filter(None, yaml.load_all(text, yaml.BaseLoader)))
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>", ', "at ").split())) from None
    if len(documents) != 1:
        raise ValueError(f"it has {len(documents)} documents")
    return documents[0]


def _python(text: str) -> Any:
    """A literal, which may be assigned to a name. Nothing is run."""
    with warnings.catch_warnings(action="ignore"):  # such as for an unknown escape, in text that is not Python at all
        statements = ast.parse(text.strip()).body
    match statements:
        case [ast.Expr(value) | ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value)]:
            return ast.literal_eval(value)
    raise ValueError("it is not one literal")


_BY_SUFFIX: dict[str, tuple[str, Callable[[str], Any]]] = {
    ".json": ("JSON", json.loads),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
    ".py": ("Python", _python),
}


def _labels_in(data: Any) -> list[str] | dict[int, str]:
    if isinstance(data, dict) and not all(map(_is_index, data)):
        collections = {key: value for key, value in data.items() if isinstance(value, list | tuple | dict)}
        if key := next((key for key in _KEYS if key in collections), None):
            data = collections[key]
        elif len(collections) == len(data) == 1:
            (data,) = collections.values()
    if not data or not isinstance(data, list | tuple | dict):
        raise ValueError("it holds no list")
    if not isinstance(data, dict):
        if not all(isinstance(item, dict) and _is_index(item.get("id")) for item in data):
            return list(map(_name, data))
        data = {item["id"]: item for item in data}
    if all(map(_is_index, data)):
        return {int(index): _name(item) for index, item in data.items()}
    if all(map(_is_index, data.values())):
        return {int(index): _name(name) for name, index in data.items()}
    raise ValueError(f"its keys are not class indices, and it has no list under {', '.join(_KEYS)}")


def _is_index(value: object) -> bool:
    return isinstance(value, int | str) and re.fullmatch(r"\d{1,9}", str(value)) is not None


def _name(item: Any) -> str:
    if isinstance(item, list | tuple) and item:  # Keras has [synset, name]
        item = item[-1]
    elif isinstance(item, dict) and "name" in item:
        item = item["name"]
    if isinstance(item, list | tuple | dict):
        raise ValueError("one of its labels is itself a list or a map")
    return "" if item is None else " ".join(str(item).split())

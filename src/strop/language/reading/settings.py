"""The settings in a JSON file or in GGUF's metadata, each checked as it is read."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from strop.errors import ModelError, UnsupportedError


def is_whole(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def is_real(value: Any) -> bool:
    return type(value) in (int, float) and math.fabs(min(max(value, -1e30), 1e30)) < 1e30


class Settings:
    """A setting that is null counts as absent. One that is absent and has no default is an error."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        """`where` goes in front of a key in a message."""
        self.values, self.where = values, where
        self._read: set[str] = set()

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def checked(self, key: str, default: Any, fits: Callable[[Any], bool], what: str) -> Any:
        value = self.get(key) if self.has(key) else default
        if value is None:
            raise ModelError(f"{self.where}{key} is missing")
        if not fits(value):
            raise ModelError(f"{self.where}{key} must be {what}, got {_shown(value)}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.checked(key, default, lambda x: is_whole(x) and x > 0, "a positive whole number"))

    def whole(self, key: str, default: int | None = None) -> int:
        return int(self.checked(key, default, is_whole, "a whole number"))

    def positive(self, key: str, default: float | None = None) -> float:
        return float(self.checked(key, default, lambda x: is_real(x) and x > 1e-30, "a positive number"))

    def real(self, key: str, default: float | None = None) -> float:
        return float(self.checked(key, default, is_real, "a number"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.checked(key, default, lambda x: type(x) in (bool, int) and x in (0, 1), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.checked(key, default, lambda x: isinstance(x, str), "text"))

    def items(self, key: str, fits: Callable[[Any], bool], what: str, count: int | None = None) -> list[Any]:
        """A list whose every item `fits`. Without a `count`, an absent one is empty."""

        def is_such(value: Any) -> bool:
            return isinstance(value, list) and count in (None, len(value)) and all(map(fits, value))

        if count is None:
            return list(self.checked(key, [], is_such, f"a list of {what}"))
        return list(self.checked(key, None, is_such, f"a list of {count} {what}"))

    def part(self, key: str) -> "Settings":
        return Settings(self.checked(key, {}, lambda x: isinstance(x, dict), "an object"), f"{self.where}{key}.")

    def refusal(self, key: str, advice: str = "") -> UnsupportedError:
        said = f"{self.where}{key} is {_shown(self.values.get(key))}, which strop does not support"
        return UnsupportedError(said + (advice and f": {advice}"))

    def refuse_unread(self, pattern: str = "", advice: str = "") -> None:
        """Of the settings that nothing has read, refuses the first that matches and is not zero, false or empty."""
        for key, value in self.values.items():
            if key not in self._read and re.search(pattern, key) and (isinstance(value, np.ndarray) or value):
                raise self.refusal(key, advice)


def _shown(value: Any) -> str:
    text = repr(value[:30].tolist() if isinstance(value, np.ndarray) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."

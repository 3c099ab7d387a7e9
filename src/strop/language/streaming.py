"""Turns the bytes of tokens into text as they come."""

import codecs
from collections.abc import Iterable

from strop.errors import InputError


class TextStream:
    """Holds back the start of a character, and text that may be the start of a stop string."""

    def __init__(self, stop: str | Iterable[str] = ()) -> None:
        self._stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(text, str) and text for text in self._stops):
            raise InputError(f"stop must be a string or a list of strings, and none may be empty, got {stop!r:.50}")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def add(self, data: bytes, *, last: bool = False) -> str:
        """The text that is now certain. Once a stop string is whole, the text ends before it."""
        text = self._held + self._decoder.decode(data, last)
        # The match that ends first wins, so the result does not depend on where the tokens end.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        certain = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            rest = text[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(text)

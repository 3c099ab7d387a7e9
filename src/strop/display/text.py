"""Names from a model, made fit to show."""

import re

# Terminal controls, line separators, the overrides of text direction, and what XML forbids.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Keeps line feeds and tabs, which cannot change what a terminal has shown."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in "\n\t" else printable(match[0]), text)


def shortened(text: str, width: int) -> str:
    """Its start and its end, since long names tend to differ at either."""
    return text if len(text) <= width else f"{text[: width // 3]}...{text[width // 3 + 3 - width :]}"

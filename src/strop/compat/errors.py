"""Errors that both engines raise as Python's own, which are strop's errors too."""

from strop.errors import InputError, StropError


class BadValue(InputError, ValueError):
    pass


class Failed(StropError, RuntimeError):
    pass

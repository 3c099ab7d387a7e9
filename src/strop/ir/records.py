"""Frozen dataclasses that are quick to define.

`dataclass` writes the source of six methods for each class and compiles it, which was half the time of importing the
compiler. Here comparing, hashing and printing are closures, and `__init__` is compiled only if the class is used.
"""

import operator
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    """`dataclass(frozen=True)`, for a class with no `field(...)` and no `__post_init__`."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or else `dataclass` would work one out
    made: Any = dataclass(frozen=True, init=False, repr=False, eq=False)(cls)
    names = tuple(f.name for f in fields(made))
    optional = [f.default is not MISSING for f in fields(made)]
    assert optional == sorted(optional), f"the fields of {cls.__name__} that have defaults must come last"
    key = operator.attrgetter("__class__", *names)

    def equal(self: T, other: object) -> bool:
        return key(self) == key(other) if other.__class__ is self.__class__ else NotImplemented

    def text(self: T) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def initialize_first(self: T, /, *args: Any, **kwargs: Any) -> None:
        made.__init__ = _initializer(made)
        made.__init__(self, *args, **kwargs)

    made.__init__, made.__eq__, made.__hash__ = initialize_first, equal, lambda self: hash(key(self))
    if "__repr__" not in vars(cls):
        made.__repr__ = text
    return cls


def _initializer(cls: Any) -> Any:
    names = [f.name for f in fields(cls)]
    stores = "".join(f"; _values[{name!r}] = {name}" for name in names)
    defined: dict[str, Any] = {}
    exec(f"def __init__({', '.join(['self', *names])}): _values = self.__dict__{stores}", defined)
    function = defined["__init__"]
    function.__defaults__ = tuple(f.default for f in fields(cls) if f.default is not MISSING)
    function.__qualname__ = f"{cls.__qualname__}.__init__"
    return function

"""An IR file as plain data. Attributes stay text until an operator asks for one as a number, a list or a word."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from strop.errors import ModelError, UnsupportedError
from strop.files import limits

T = TypeVar("T")

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_LARGEST = 2**32


@dataclass(frozen=True)
class Attributes:
    """A getter without a default demands its attribute. Empty text counts as absent, except as an empty list."""

    attributes: Mapping[str, str]

    def has(self, name: str) -> bool:
        return bool(self.attributes.get(name, "").strip())

    def _parsed(self, name: str, default: T | None, parse: Callable[[str], T]) -> T:
        if not self.has(name):
            if default is None:
                raise ModelError(f"the attribute {name!r} is missing")
            return default
        try:
            return parse(self.attributes[name].strip())
        except (ValueError, KeyError):
            raise ModelError(f"the attribute {name!r} cannot be {self.attributes[name][:200]!r}") from None

    def _listed(self, name: str, default: Iterable[T], parse: Callable[[str], T], count: int | None = None) -> list[T]:
        limits.NODES.check(self.attributes.get(name, "").count(","), f"the length of the attribute {name!r}")
        items = self._parsed(name, list(default), lambda text: [parse(x.strip()) for x in text.rstrip(",").split(",")])
        if count not in (None, len(items)):
            raise ModelError(f"the attribute {name!r} must have {count} items, got {len(items)}")
        return items

    def text(self, name: str, default: str | None = None) -> str:
        return self._parsed(name, default, str)

    def integer(self, name: str, default: int | None = None, *, least: int = -_LARGEST) -> int:
        return self._parsed(name, default, lambda text: _integer(text, least, _LARGEST))

    def positive(self, name: str, default: int | None = None) -> int:
        return self.integer(name, default, least=1)

    def wide(self, name: str, default: int | None = None) -> int:
        """An integer of 64 bits, such as an offset."""
        return self._parsed(name, default, lambda text: _integer(text, -(2**63), 2**64))

    def real(self, name: str, default: float | None = None) -> float:
        return self._parsed(name, default, _real)

    def flag(self, name: str, default: bool = False) -> bool:
        return self._parsed(name, default, lambda text: _FLAGS[text.lower()])

    def integers(
        self, name: str, default: Iterable[int] = (), *, count: int | None = None, least: int = -_LARGEST
    ) -> list[int]:
        return self._listed(name, default, lambda text: _integer(text, least, _LARGEST), count)

    def reals(self, name: str, default: Iterable[float] = (), *, count: int | None = None) -> list[float]:
        return self._listed(name, default, _real, count)

    def measures(self, name: str, default: Iterable[float] = (), *, count: int | None = None) -> list[float]:
        """The sizes, ratios or scales of boxes."""
        return self._listed(name, default, _measure, count)

    def words(self, name: str, default: Iterable[str] = (), *, count: int | None = None) -> list[str]:
        return self._listed(name, default, str.lower, count)

    def choice(self, name: str, choices: Mapping[str, T], default: str | None = None) -> T:
        """What a word stands for. Case plays no part, nor does a prefix such as "caffe.PriorBoxParameter."."""
        if (word := self.text(name, default).rpartition(".")[2].lower()) not in choices:
            raise UnsupportedError(f"{name} must be one of {', '.join(choices)}, got {self.text(name, default)!r}")
        return choices[word]

    def keyword(self, name: str, *allowed: str) -> str:
        """One of some words, the first by default."""
        return self.choice(name, {word: word for word in allowed}, allowed[0])


def _integer(text: str, least: int, most: int) -> int:
    """Older converters write some integers as "2.0"."""
    whole, _, fraction = text.partition(".")
    if fraction.strip("0") or not least <= (number := int(whole)) <= most:
        raise ValueError(text)
    return number


def _real(text: str) -> float:
    if math.isnan(number := float(text)):
        raise ValueError(text)
    return number


def _measure(text: str) -> float:
    if not 1 / _LARGEST < (number := float(text)) < _LARGEST:
        raise ValueError(text)
    return number


@dataclass(frozen=True)
class Port:
    """`shape` has −1 for a size that varies."""

    id: str
    shape: tuple[int, ...] = ()
    precision: str = ""
    names: tuple[str, ...] = ()


class Source(NamedTuple):
    """One output of a layer, by its position."""

    layer: Layer
    position: int = 0

    @property
    def port(self) -> Port:
        return self.layer.outputs[self.position]

    @property
    def default_name(self) -> str:
        return self.layer.name + (f".{self.position}" if len(self.layer.outputs) > 1 else "")


@dataclass(eq=False)
class Layer:
    """`opset` is 0 in a legacy file, and None for an extension."""

    id: str
    name: str
    type: str
    opset: int | None
    attributes: dict[str, str] = field(default_factory=dict)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)  # what feeds each input
    read: set[int] = field(default_factory=set)  # the outputs that feed something
    blobs: dict[str, Attributes] = field(default_factory=dict)  # where a legacy layer's weights lie
    bodies: dict[str, Body] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"layer {self.id} {self.name!r} ({self.type})"


@dataclass(eq=False)
class Network:
    """Both dictionaries are keyed by what a port map calls their entries, in the file's order."""

    layers: list[Layer]
    parameters: dict[str, Layer]
    results: dict[str, Source]


@dataclass(frozen=True)
class Link(Attributes):
    """An entry of a port map. `outer` is a position among the layer's inputs, or a port's id for its outputs."""

    outer: int
    inner: str


@dataclass(frozen=True)
class Body:
    network: Network
    inputs: list[Link]
    outputs: list[Link]
    back_edges: dict[str, str]  # a parameter: the result that it takes from the iteration before

"""A format's table of operators. It refuses, by name, whatever a node has that its operator does not know.

An attribute is known if the lowering obeys it, or if it cannot change a result. Dropping any other would give a wrong
answer without a sign of it.
"""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from strop.builder import GraphBuilder
from strop.errors import InputError, ModelError, UnsupportedError
from strop.ir.graph import Value

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# The last resort, for a fault that no check has foreseen. The mutation tests fail whenever it is reached.
_UNFORESEEN = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
_MOST_NAMED = 10  # in one error


def refuse_unknown(what: str, names: Iterable[str]) -> None:
    """Raises if there are any `names`. `what` is a plural, such as "attributes"."""
    if names := list(names):
        listed = ", ".join(name[:100] for name in names[:_MOST_NAMED])
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        raise UnsupportedError(f"it has {what} that strop does not know: {listed}{more}")


def refuse_extra_inputs(names: Sequence[str | None], most: float) -> None:
    """`names` has None for each input that the node leaves out."""
    if len(names) <= most:
        return
    extra = [(index, name) for index, name in enumerate(names) if index >= most and name is not None]
    refuse_unknown("inputs", (f"input {index} {name!r}" if name else f"input {index}" for index, name in extra))


def refuse_newer(what: str, version: int, newest: float) -> None:
    """A later version may give the same names another meaning."""
    if version > newest:
        raise UnsupportedError(f"it needs {what} {version}, and the newest that strop knows is {newest}")


def refuse_signature(signature: str | None, format_: str) -> None:
    if signature is not None:
        raise InputError(f"there is no signature {signature!r}: {format_} models have none")


def check_rank(x: Value, form: str, what: str) -> None:
    """`form` is a rank such as "3", a least rank "3+", a choice of ranks "3|4", "one" for one element, or "*"."""
    if form == "*":
        return
    if form == "one":
        if x.size != 1 and isinstance(x.size, int):
            raise ModelError(f"{what} must have one element, got {x.type}")
        return
    suits = x.rank >= int(form[:-1]) if form.endswith("+") else str(x.rank) in form.split("|")
    if not suits:
        raise ModelError(f"{what} must have rank {form.replace('|', ' or ').replace('+', ' or more')}, got {x.type}")


@dataclass(frozen=True, kw_only=True)
class Operator:
    """How one operator of a file format is built from strop's. A format adds its own fields in a subclass.

    `lower(b, node, *inputs)` returns a result, or a tuple or list of them. Its parameters say which inputs it takes:
    one that the node leaves out arrives as None, and only where the parameter has a default.
    """

    lower: Callable[..., Any]
    attributes: str = ""  # the known ones, between spaces; "axis:1-6" is known only in the versions 1 to 6
    ranks: str = ""  # of the first inputs, between spaces, each in the notation of `check_rank`
    gaps: bool = False  # whether those that `lower` takes as `*inputs` may be left out too
    most_inputs: float | None = None  # where the parameters of `lower` do not say it
    newest: float = math.inf  # the last version whose meaning is known

    # The format's own words, for errors.
    ATTRIBUTES: ClassVar[str] = "attributes"
    VERSION: ClassVar[str] = "opset"

    @cached_property
    def known(self) -> dict[str, tuple[int, float]]:
        """The first and last version in which each attribute is known."""
        found: dict[str, tuple[int, float]] = {}
        for word in self.attributes.split():
            name, _, versions = word.partition(":")
            first, _, last = versions.partition("-")
            found[name] = int(first or 0), int(last) if last else math.inf
        return found

    @cached_property
    def _parameters(self) -> tuple[list[bool], bool]:
        """Whether each named input of `lower` is optional, and whether any number may follow them."""
        parameters = list(inspect.signature(self.lower).parameters.values())[2:]
        optional = [p.default is not p.empty for p in parameters if p.kind != p.VAR_POSITIONAL]
        return optional, len(optional) < len(parameters)

    def knows(self, attribute: str, version: int) -> bool:
        versions = self.known.get(attribute)
        return versions is not None and versions[0] <= version <= versions[1]

    def check(self, attributes: Iterable[str], inputs: Sequence[str | None], version: int = 1) -> None:
        """Refuses a node that has anything unknown. It is given the names of its attributes and of its inputs."""
        refuse_newer(self.VERSION, version, self.newest)
        refuse_unknown(self.ATTRIBUTES, (name for name in attributes if not self.knows(name, version)))
        refuse_extra_inputs(inputs, self._most_inputs)

    @property
    def _most_inputs(self) -> float:
        optional, variadic = self._parameters
        if self.most_inputs is not None:
            return self.most_inputs
        return math.inf if variadic else len(optional)

    def apply(self, b: GraphBuilder, node: object, inputs: Sequence[Any]) -> list[Any]:
        """The node's results."""
        optional, _ = self._parameters
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if len(inputs) > self._most_inputs:
            refuse_extra_inputs([""] * len(inputs), self._most_inputs)
        inputs += [None] * (len(optional) - len(inputs))
        self.check_inputs(inputs)
        try:
            return self.results(b, node, inputs)
        except _UNFORESEEN as error:
            types = ", ".join(str(x.type) for x in inputs if isinstance(x, Value))
            raise ModelError(f"its {self.ATTRIBUTES} and inputs ({types}) do not suit the operator: {error}") from error

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        optional, _ = self._parameters
        for index, x in enumerate(inputs):
            if x is None and not (optional[index] if index < len(optional) else self.gaps):
                raise ModelError(f"input {index} is missing")
        for index, (x, form) in enumerate(zip(inputs, self.ranks.split(), strict=False)):
            if x is not None:
                check_rank(x, form, f"input {index}")

    def results(self, b: GraphBuilder, node: Any, inputs: Sequence[Any]) -> list[Any]:
        results = self.lower(b, node, *inputs)
        return list(results) if isinstance(results, tuple | list) else [results]


Kind = TypeVar("Kind", bound=Operator)


def by_name(rows: Mapping[str, str]) -> dict[str, str]:
    """From rows like {"Conv Pool": "strides", "Conv": "group"}, all the words that each name has."""
    words: defaultdict[str, list[str]] = defaultdict(list)
    for names, row in rows.items():
        for name in names.split():
            words[name] += row.split()
    return {name: " ".join(found) for name, found in words.items()}


class Registry(dict[str, Kind], Generic[Kind]):
    """Operators by name. `specify(name)` gives the fields that a format keeps in tables of its own."""

    def __init__(self, kind: type[Kind], specify: Callable[[str], Mapping[str, Any]] = lambda name: {}) -> None:
        super().__init__()
        self._kind, self._specify = kind, specify

    def register(self, *names: str, **fields: Any) -> Callable[[Lowering], Lowering]:
        """A decorator for the lowering of these operators. `fields` are those of the registry's kind of Operator."""

        def add(lower: Lowering) -> Lowering:
            for name in names:
                self[name] = self._kind(lower=lower, **{**self._specify(name), **fields})
            return lower

        return add

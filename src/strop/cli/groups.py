"""Options that come together, and reach a command as one value."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Group:
    """In `Annotated[T, Group(make)]`, the parameters of `make` are the options, and its result is the T."""

    make: Callable[..., Any]


def expanded(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command as typer must see it, with each group's options in the group's place."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        match getattr(parameter.annotation, "__metadata__", ()):
            case (Group(make),):
                members = inspect.signature(make).parameters
                groups[name] = make, members
                parameters += members.values()
            case _:
                parameters.append(parameter)

    @functools.wraps(command)
    def gathering(**given: Any) -> Any:
        made = {name: make(*map(given.pop, members)) for name, (make, members) in groups.items()}
        return command(**given, **made)

    gathering.__signature__ = inspect.Signature([x.replace(kind=x.KEYWORD_ONLY) for x in parameters])  # type: ignore[attr-defined]
    gathering.__annotations__ = {x.name: x.annotation for x in parameters}
    return gathering

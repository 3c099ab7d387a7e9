"""Names a program's outputs and finds its inputs, from the trees in which PyTorch nests them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from strop.formats.pytorch.read.program import Name, Path


@dataclass(frozen=True)
class Tree:
    """A tuple, a dict or the like, with None for each leaf. `context` is what PyTorch keeps to rebuild it."""

    children: Sequence[Tree | None]
    context: Any = None

    @property
    def keys(self) -> list[str] | None:
        """A dict lists them in its context, and a dataclass in the first item of that."""
        listed = self.context
        if isinstance(listed, list | tuple) and listed and isinstance(listed[0], list):
            listed = listed[0]
        return (
            list(map(str, listed)) if isinstance(listed, list | tuple) and len(listed) == len(self.children) else None
        )


def _leaves(tree: Tree | None, path: Path = ()) -> Iterator[Path]:
    if tree is None:
        yield path
        return
    for key, child in zip(tree.keys or map(str, range(len(tree.children))), tree.children, strict=True):
        yield from _leaves(child, (*path, key))


def input_paths(tree: Tree | None, parameters: Sequence[str], inputs: Sequence[str | None]) -> dict[Path, str]:
    """The input that each path leads to. `tree` is (args, kwargs), and `parameters` names both, in order."""
    arguments = [child for part in (tree.children if tree else ()) if part for child in part.children]
    paths = [path for name, child in zip(parameters, arguments, strict=False) for path in _leaves(child, (name,))]
    return {path: name for path, name in zip(paths, inputs, strict=False) if name is not None}


def named_outputs(tree: Tree | None, outputs: Sequence[Any]) -> dict[str, Any]:
    """By their keys if the module returns a dict or a dataclass, and else by PyTorch's names. None is left out."""
    paths = list(_leaves(tree)) if tree and tree.keys else []
    named: dict[str, Any] = {}
    for index, output in enumerate(outputs):
        if len(paths) == len(outputs):
            name = ".".join(paths[index])
        else:
            name = output.text if isinstance(output, Name) else f"output_{index}"
        while name in named:
            name += f"_{index}"
        if output is not None:
            named[name] = output
    return named

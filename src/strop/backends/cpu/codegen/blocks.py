"""Basic blocks, scopes and variables: structured control flow, written straight to SSA form.

No LLVM pass runs on the result, because the passes would cost more time than all the rest of a first load. So this
layer does the two that matter: it shares equal instructions, and puts scalar arithmetic outside the loops that it
does not depend on.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from strop.backends.cpu.codegen.vectors import Vec
from strop.ir.types import DType

_LEVEL = operator.attrgetter("level")


@dataclass
class Block:
    label: str
    lines: list[str] = field(default_factory=list)
    end: str = ""


@dataclass
class Scope:
    """A loop's body or one side of a branch. Its `block` stays open while inner scopes are written."""

    block: Block
    loops: bool = False
    hidden: list[tuple[Hashable, Any]] = field(default_factory=list)  # what keys stood for before it remembered them
    touched: dict[Variable, tuple[Vec, Vec]] = field(default_factory=dict)  # the value before the scope, and at its top


class Variable:
    """A value that loops and branches may change. It lives in registers."""

    def __init__(self, blocks: Blocks, initial: Vec) -> None:
        self.blocks, self.current, self.level = blocks, initial, blocks.level

    def _touch(self) -> None:
        if self in self.blocks.scopes[-1].touched:  # and then in all the scopes around that one, too
            return
        for level, scope in enumerate(self.blocks.scopes[self.level + 1 :], self.level + 1):
            if self not in scope.touched:
                before = self.current
                if scope.loops:
                    self.current = Vec(before.f, self.blocks.fresh(), before.dtype, before.lanes, level)
                scope.touched[self] = (before, self.current)

    @property
    def value(self) -> Vec:
        self._touch()
        return self.current

    @value.setter
    def value(self, new: Vec) -> None:
        self._touch()
        self.current = new.broadcast(self.current.lanes)


class Blocks:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self.blocks = [Block("top")]
        self.scopes = [Scope(self.blocks[0])]
        self.level = 0  # of the innermost scope
        self._known: dict[Hashable, Any] = {}

    def _enter(self, scope: Scope) -> None:
        self.scopes.append(scope)
        self.level += 1

    def _exit(self) -> Scope:
        scope = self.scopes.pop()
        self.level -= 1
        self._known.update(reversed(scope.hidden))
        return scope

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def statement(self, text: str) -> None:
        self.scopes[-1].block.lines.append(text)

    def emit(self, text: str, dtype: DType, lanes: int = 1, level: int | None = None) -> Vec:
        level, name = self.level if level is None else level, f"%v{next(self._numbers)}"
        self.scopes[level].block.lines.append(f"{name} = {text}")
        return Vec(self, name, dtype, lanes, level)  # type: ignore[arg-type]

    def recall(self, key: Hashable) -> Any:
        """What was remembered in this scope or one around it, or None."""
        return self._known.get(key)

    def remember(self, key: Hashable, value: Vec, level: int | None = None) -> Vec:
        self.scopes[self.level if level is None else level].hidden.append((key, self._known.get(key)))
        self._known[key] = value
        return value

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Vec) -> Vec:
        """An instruction without effects. Vectors are not moved out of loops, where they would hold registers."""
        known: Vec | None = self._known.get(key := (text, dtype))
        if known is not None:
            return known
        level = max(map(_LEVEL, operands)) if lanes == 1 else self.level
        self.scopes[level].hidden.append((key, None))
        self._known[key] = result = self.emit(text, dtype, lanes, level)
        return result

    def _block(self) -> Block:
        self.blocks.append(Block(f"b{next(self._numbers)}"))
        return self.blocks[-1]

    def _phi(self, block: Block, result: Vec, *ways: tuple[Vec, Block]) -> Vec:
        sources = ", ".join(f"[{value.ref}, %{source.label}]" for value, source in ways)
        block.lines.insert(0, f"{result.ref} = phi {result.type} {sources}")
        return result

    @contextmanager
    def when(self, condition: Vec) -> Iterator[None]:
        before, first = self.scopes[-1].block, self._block()
        self._enter(Scope(first))
        yield
        scope, after = self._exit(), self._block()
        before.end = f"br {condition.typed}, label %{first.label}, label %{after.label}"
        returns = bool(scope.block.end)
        scope.block.end = scope.block.end or f"br label %{after.label}"
        self.scopes[-1].block = after
        for variable, (old, _) in scope.touched.items():
            if returns:
                variable.current = old
            elif variable.current is not old:
                merged = Vec(old.f, self.fresh(), old.dtype, old.lanes, self.level)
                variable.current = self._phi(after, merged, (old, before), (variable.current, scope.block))

    def either(self, condition: Vec, yes: Callable[[], Vec], no: Callable[[], Vec]) -> Vec:
        """The value of one of two functions; only that one runs."""
        before, ways, firsts = self.scopes[-1].block, [], []
        for side in (yes, no):
            firsts.append(self._block())
            self._enter(Scope(firsts[-1]))
            ways.append((side(), self._exit().block))
        after = self.scopes[-1].block = self._block()
        before.end = f"br {condition.typed}, label %{firsts[0].label}, label %{firsts[1].label}"
        for _, block in ways:
            block.end = f"br label %{after.label}"
        like = ways[0][0]
        return self._phi(after, Vec(like.f, self.fresh(), like.dtype, like.lanes, self.level), *ways)

    @contextmanager
    def repeat(self, again: Callable[[], Vec]) -> Iterator[None]:
        """Runs the body once, and then for as long as `again` holds."""
        before, first = self.scopes[-1].block, self._block()
        self._enter(Scope(first, loops=True))
        yield
        condition = again()
        scope, after = self._exit(), self._block()
        before.end = f"br label %{first.label}"
        scope.block.end = f"br {condition.typed}, label %{first.label}, label %{after.label}"
        self.scopes[-1].block = after
        for variable, (old, top) in scope.touched.items():
            last = variable.current
            self._phi(first, top, (old, before), (last, scope.block))
            variable.current = old if last is top else Vec(last.f, last.ref, last.dtype, last.lanes, self.level)

    @contextmanager
    def as_long_as(self, condition: Callable[[], Vec]) -> Iterator[None]:
        with self.when(condition()), self.repeat(condition):
            yield

    def leave(self, result: Vec | None = None) -> None:
        """Returns from the function. It must be the last thing in a `when` or in the function."""
        self.scopes[-1].block.end = "ret void" if result is None else f"ret {result.typed}"

    def body(self) -> str:
        return "".join(
            "\n".join([f"{block.label}:", *block.lines, block.end or "ret void", ""]) for block in self.blocks
        )

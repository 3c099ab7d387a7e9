"""The rewrite engine: a builder that replays a graph, and offers each node to the rules before adding it.

A rule is `rule(b, op, *inputs)`. It looks backwards from the inputs, and gives a value to stand for the node, or None.
What it builds is offered to the rules in turn, so the rules of one pass must not undo each other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from strop.builder.narrow import narrow_constant
from strop.builder.replay import Replayer
from strop.ir.graph import Graph, Node, Operation, Value
from strop.ir.structure import Uses, without_dead_code
from strop.ir.types import Array, TensorType
from strop.ops.base import Op
from strop.ops.control import If, Loop
from strop.ops.elementwise import Map, Require
from strop.ops.foreign import Callback
from strop.ops.movement import Reshape, Transpose
from strop.ops.sizes import Dims
from strop.passes.exactness import exact_nodes

Rule: TypeAlias = Callable[..., Value | None]
Key: TypeAlias = type[Operation] | str
R = TypeVar("R", bound=Rule)
_MOST_COPIED_AT_ONCE, _MOST_COPIED = 1 << 22, 1 << 25  # elements
CHANNELS_LAST = "/channels_last"  # ends the name of a tensor that the model has channels-first


class RuleSet:
    """Rules in the order in which they are tried."""

    def __init__(self, *parts: RuleSet) -> None:
        self._rules: list[tuple[tuple[Key, ...], Rule]] = [entry for part in parts for entry in part._rules]
        self._chosen: dict[Key, list[Rule]] = {}

    def on(self, *keys: Key) -> Callable[[R], R]:
        """Adds a rule for some classes of operator, or names of elementwise functions."""

        def add(rule: R) -> R:
            self._rules.append((keys, rule))
            return rule

        return add

    def suiting(self, op: Operation) -> list[Rule]:
        key = op.function if isinstance(op, Map) else type(op)
        if key not in self._chosen:
            names = {key, *type(op).__mro__}
            self._chosen[key] = [rule for keys, rule in self._rules if not names.isdisjoint(keys)]
        return self._chosen[key]


def rewrite(graph: Graph, rules: RuleSet) -> Graph:
    """A graph with the same inputs, outputs, types and symbols. It is `graph` itself if no rule applies.

    `graph` should hold no dead code, which would count as a use of its operands.
    """
    if not any(rules.suiting(node.op) for node in graph.walk()):
        return graph
    b = Rewriter(graph, rules)
    with np.errstate(all="ignore"):  # constants overflow here as they would at run time
        b.run()
    return b.closed() if b.changed else graph


class Rewriter(Replayer):
    """Rebuilds one graph. A subgraph gets a rewriter of its own, so no rule sees across a branch or a loop."""

    def __init__(self, graph: Graph, rules: RuleSet, *, exact_results: bool = False) -> None:
        super().__init__(graph)
        self._rule_set, self._exact_results = rules, exact_results
        self._uses = Uses.of(graph)
        # The new values that use each new value, and how often. None stands for old nodes that are still to come.
        self._users: defaultdict[Value, dict[Value | None, int]] = defaultdict(dict)
        self._types: dict[tuple[Op, tuple[TensorType, ...]], tuple[TensorType, ...]] = {}
        self.changed = False
        self._copied = 0  # elements of weights
        self.variables = {self.new[v.before] for v in graph.variables}  # as they are when a run starts
        self._node: Node
        self._operands_now: tuple[Value, ...] = ()

    @cached_property
    def _exact_nodes(self) -> set[Node]:
        return exact_nodes(self.old, self._exact_results)

    @property
    def exact(self) -> bool:
        """Whether the node being replayed must round just as it is written."""
        return self._node in self._exact_nodes

    @cached_property
    def has_requirements(self) -> bool:
        """If so, a rule that leaves a value unread might silence an error."""
        return any(isinstance(node.op, Require) for node in self.old.walk())

    def only_read_as(self, kind: type[Operation], position: int) -> bool:
        """Whether the node being replayed serves only as one operand of operators of one kind."""
        (result,) = self._node.outputs

        def suits(node: Node) -> bool:
            return isinstance(node.op, kind) and result not in node.inputs[:position] + node.inputs[position + 1 :]

        return self._uses.only_read_by(result, suits)

    def sole(self, value: Value) -> bool:
        """Whether the node being replayed is all that needs the value, and by one path. It only ever guides speed."""
        while users := self._users.get(value):
            (user, count), *others = users.items()
            if others or count > 1:
                return False
            if user is None:
                return value in self._operands_now
            value = user
        return value.node is not None

    def may_copy(self, weights: Array) -> bool:
        """Whether a rule may make a changed copy of these. Memory for that is rationed, and what it saves is little."""
        if weights.size > _MOST_COPIED_AT_ONCE or self._copied + weights.size > _MOST_COPIED:
            return False
        self._copied += weights.size
        return True

    def again(self, value: Value, *inputs: Value) -> Value:
        """The operator that made `value` on other inputs, still named after the same source."""
        assert value.node
        assert isinstance(value.node.op, Op)
        with self.at(value.node.source):
            return self.add(value.node.op, *inputs)

    def replayed(self, steps: Iterable[Value], x: Value) -> Value:
        """x, after each of the operators that made `steps`, in the place of its first operand."""
        for step in steps:
            x = self.again(step, x, *step.operands[1:])
        return x

    def verbatim(self, op: Op, *inputs: Value) -> Value:
        """Adds a node without offering it to the rules."""
        return self._inferred(op, inputs)[0]

    def emit(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        inputs = self._dequantized(op, tuple(inputs))
        return self._improved(op, inputs) or self._inferred(op, inputs)

    def _inferred(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """Layers repeat, and so do their types: shape rules on symbolic sizes are most of the cost of a new node."""
        if all(x.data is not None or isinstance(x.op, Dims) or narrow_constant(x) for x in inputs):  # it may fold
            return super().emit(op, inputs)
        key = (op, tuple([value.type for value in inputs]))
        if types := self._types.get(key):
            return self._shared(op, inputs, types)
        results = super().emit(op, inputs)
        self._types[key] = tuple(value.type for value in results)
        return results

    def _shared(self, op: Op, inputs: tuple[Value, ...], types: tuple[TensorType, ...]) -> tuple[Value, ...]:
        if (known := self._scope.shared.get(key := (op, inputs))) is None:
            known = self._scope.shared[key] = self._create(op, inputs, types)
        return known

    def _improved(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if inputs and inputs[0].data is not None and not op.binds and all(value.data is not None for value in inputs):
            folded = super().emit(op, inputs)
            if all(value.data is not None for value in folded):
                return folded
        for rule in self._rule_set.suiting(op):
            if (result := rule(self, op, *inputs)) is not None:
                return (result,)
        return ()

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        self._node, self._operands_now = node, inputs
        results = self._rewritten(node, inputs)
        for old, value in zip(node.outputs, results, strict=True):
            _name_other_layout(value, old.name)
            self._count(value, self._uses.count(old))
        for value in inputs:
            if value.node:
                self._count(value, -1)
        return results

    def _rewritten(self, node: Node, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        op, types = node.op, tuple([value.type for value in node.outputs])
        assert isinstance(op, Op)
        if op.graphs:
            assert isinstance(op, If | Loop)
            return self._create(*self._with_new_subgraphs(op, inputs), types)
        if results := self._improved(op, inputs):
            (result,), (wanted,), self.changed = results, types, True
            if result.shape != wanted.shape:  # the same sizes by another formula
                result = self.verbatim(Reshape(wanted.shape), result)
            assert result.type == wanted, f"{node.source}: a rewrite gave {result.type} for {wanted}"
            return (result,)
        # Every value keeps its type, so the old node's types and guards still hold, and need not be inferred again.
        return self._create(op, inputs, types) if isinstance(op, Callback) else self._shared(op, inputs, types)

    def _with_new_subgraphs(self, op: If | Loop, inputs: tuple[Value, ...]) -> tuple[Op, tuple[Value, ...]]:
        condition, *arguments = inputs
        carried = op.carried if isinstance(op, Loop) else 0
        inner = {
            name: Rewriter(without_dead_code(graph), self._rule_set, exact_results=self.exact)
            for name, graph in op.graphs.items()
        }
        read = {i for b in inner.values() for i, old in enumerate(b.old.parameters) if b._uses.count(old)}
        kept = {i for i, x in enumerate(arguments) if i < carried or (i in read and x.data is None)}
        graphs: dict[str, Any] = {}
        for name, b in inner.items():
            for i, (old, x) in enumerate(zip(b.old.parameters, arguments, strict=True)):
                if i not in kept:  # a constant moves inside, and any other will do for what is not read
                    b.new[old] = b.constant(0) if x.data is None else b.new_constant(x)
            graphs[name] = b.run().closed()
        self.changed |= len(kept) < len(arguments)
        self.changed |= any(b.changed or len(b.old.nodes) < len(op.graphs[name].nodes) for name, b in inner.items())
        return replace(op, **graphs), (condition, *(arguments[i] for i in sorted(kept)))

    def closed(self, inputs: Sequence[Value] | None = None, outputs: Mapping[str, Value] | None = None) -> Graph:
        graph = super().closed(inputs, outputs)
        del self._uses, self._users, self._types  # or the new values would keep them alive, through their builder
        return graph

    def _count(self, value: Value, change: int) -> None:
        """Adds or removes uses by old nodes. A value uses its operands only while it has users itself."""
        pending: list[tuple[Value, Value | None, int]] = [(value, None, change)] if change and value.node else []
        while pending:
            value, user, change = pending.pop()
            users = self._users[value]
            was_used = bool(users)
            if count := users.pop(user, 0) + change:
                users[user] = count
            if was_used != bool(users):
                for operand in value.operands:
                    if operand.node:
                        pending.append((operand, value, 1 if users else -1))


def _name_other_layout(x: Value, name: str) -> None:
    """A transpose between layouts may soon cancel, so what it moves gets a name too."""
    if name and isinstance(x.op, Transpose) and x.rank > 2 and not (moved := x.operands[0]).name:
        if x.op.order == (0, x.rank - 1, *range(1, x.rank - 1)) and not name.endswith(CHANNELS_LAST):
            moved.name = name + CHANNELS_LAST
        elif x.op.order == (0, *range(2, x.rank), 1) and name.endswith(CHANNELS_LAST):
            moved.name = name.removesuffix(CHANNELS_LAST)

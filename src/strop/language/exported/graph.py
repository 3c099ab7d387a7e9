"""Reads an exported decoder as a graph for one sequence, whose cache is its variables.

| input | shape | meaning |
|---|---|---|
| tokens | [1, new] | |
| history | [past, 0] | it holds nothing, and tells how many tokens came before |
| wanted | [logits] | the new tokens whose logits are wanted |

The file's other inputs are computed from these while it is read. So its arithmetic on masks and lengths is done then.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Sequence

import numpy as np
import numpy.typing as npt

from strop import formats
from strop.builder import GraphBuilder
from strop.builder.symbolic import content
from strop.errors import ModelError, UnsupportedError
from strop.formats.common.budget import FileBudget
from strop.ir.dims import Dim, Symbol, substitute, symbols
from strop.ir.graph import Graph, Value
from strop.ir.structure import without_dead_code
from strop.ir.types import BOOL, F32, I32, I64, U8, Quantization, TensorType, show_shape
from strop.language.exported.attention import appended, made_causal, with_pages
from strop.language.exported.batching import batched
from strop.language.exported.caches import APPENDS, LONGEST, ONE_AT_A_TIME, SEVERAL_IN_DOUBT
from strop.language.exported.outputs import wanted_rows
from strop.language.reading.export import Export
from strop.ops.base import Op
from strop.ops.control import If
from strop.ops.elementwise import Cast, Map
from strop.ops.indexing import Gather
from strop.ops.movement import Concat, Slice, Transpose, View
from strop.ops.reduction import Reduce


def decoder(export: Export) -> Graph:
    graph = _read(export, ())
    past, new = graph.parameters[1].shape[0], graph.parameters[0].shape[1]
    longest = _before_other_tables(graph, past, new)
    # A cache that drops its oldest tokens has a length of its own, which shows only in what is assigned to it.
    if loose := [x.name for x in graph.variables if x.before.shape[:1] == (past,) and x.after.shape[0] != past + new]:
        graph = _read(export, loose)
    elif all(x.before.shape[:1] == (past,) and appended(x) for x in graph.variables):
        graph.metadata[APPENDS] = ""
        graph = with_pages(made_causal(graph, past, new) if SEVERAL_IN_DOUBT in graph.metadata else graph, past, new)
        if graph.metadata.keys().isdisjoint([ONE_AT_A_TIME, SEVERAL_IN_DOUBT]):
            graph = batched(graph, past, new)
    graph.metadata |= {LONGEST: str(longest)} if longest else {}
    return graph


def _before_other_tables(graph: Graph, past: Dim, new: Dim) -> int | None:
    """With LongRoPE a branch picks other sines and cosines beyond some length, which do not suit the cached keys."""
    (before,), (count,) = symbols(past), symbols(new)
    branches = (node for node in graph.nodes if isinstance(node.op, If) and len(node.inputs) == 1)
    conditions = (content(node.inputs[0]) for node in branches if [x.rank for x in node.outputs] == [2, 2])
    test = next((x.item() for x in conditions if x is not None and symbols(x.item()) == {before, count}), None)
    if test is None:
        return None
    first = substitute(test, {before: 0, count: 1})
    return bisect_left(range(1 << 30), True, key=lambda n: substitute(test, {before: n, count: 1}) != first)


def _read(export: Export, loose: Collection[str]) -> Graph:
    b = _Builder(export, loose)
    b.budget = FileBudget(lambda: export.file.size)
    with formats.reading(export.file) as read:
        read(b, None)
        return without_dead_code(b.finished())


class _Builder(GraphBuilder):
    def __init__(self, export: Export, loose: Collection[str]) -> None:
        super().__init__(keeps_composites=True)
        self._export, self._loose = export, loose
        self._past, self._new = Symbol("past", typical=256).dim, Symbol("new", 1, typical=256).dim
        self._tokens = super().input("tokens", [1, self._new], I32)
        super().input("history", [self._past, 0], U8)
        self._wanted = super().input("wanted", ["logits"], I32)
        self._ones: set[Value] = set()  # the attention mask, and its views
        self._roles: set[str] = set()
        self._one_at_a_time = False
        self._presents: dict[str, str] = {}  # the variable for each output that is still to come
        self._logits: Value | None = None

    def input(
        self,
        name: str,
        shape: Sequence[Dim | str | None],
        dtype: npt.DTypeLike = F32,
        *,
        quantization: Quantization | None = None,
    ) -> Value:
        sizes = [size if isinstance(size, int) and size >= 0 else None for size in shape]
        role = self._export.role(name)
        self._roles.add(role)
        match role, sizes:
            case "input_ids", [1 | None, 1 | None as length]:
                self._one_at_a_time |= length == 1
                return self.cast(self._tokens, dtype)
            case "attention_mask", [1 | None, None]:
                self._ones.add(mask := self.full([1, self._past + self._new], 1, dtype))
                return mask
            case ("position_ids", [1 | None, 1 | None]) | ("cache_position", [1 | None]):
                positions = self.cast(self.iota(self._new) + self._past, dtype)
                return self.reshape(positions, (1, self._new)[-len(sizes) :])
            case "beam_idx", [1 | None]:
                return self.constant([0], dtype)
            case "use_cache_branch", [] | [1]:
                return self.constant(np.ones([1] * len(sizes), dtype))
            case (("input_ids" | "attention_mask" | "position_ids"), _):
                raise UnsupportedError(f"its input {name!r} must take one sequence of any length, not {_shown(shape)}")
        if present := self._export.present(name):
            self._presents[present] = name
            self.variable(name, self.constant(np.zeros(self._first_shape(name, sizes), dtype)))
            return self.read(name)
        raise UnsupportedError(f"strop does not know what to give its input {name!r}, of the shape {_shown(shape)}")

    def _first_shape(self, name: str, sizes: list[int | None]) -> list[int]:
        """The time axis is the one that varies, beside the batch. A state without one starts as zeros."""
        batch = 1 if sizes[:1] == [2] and len(sizes) == 5 else 0  # keys and values in one tensor
        sizes[batch : batch + 1] = [size or 1 for size in sizes[batch : batch + 1]]
        if sizes.count(None) > 1 and len(sizes) == 4:
            sizes[1], sizes[3] = sizes[1] or self._export.key_heads, sizes[3] or self._export.head_size
        if sizes.count(None) > 1:
            raise UnsupportedError(f"its input {name!r} has the shape {_shown(sizes)}, where only the time may vary")
        shape = [size or 0 for size in sizes]
        self.afford(8 * self.stated_size(shape, I64, f"input {name!r}"), f"input {name!r}")
        return shape

    def variable(self, name: str, initial: Value | TensorType, *, grows: int | None = None) -> None:
        super().variable(name, initial, grows=grows)
        start, before = self._variables[name]
        if start is not None and start.shape[:1] == (0,) and name not in self._loose:
            before.set_type(before.type.with_shape((self._past, *before.shape[1:])))

    def output(self, name: str, value: object) -> None:
        assert isinstance(value, Value)
        if name in self._presents:
            self.assign(self._presents.pop(name), value)
        elif self._export.role(name) == "logits":
            self._logits = value

    def finished(self) -> Graph:
        for present, past in self._presents.items():
            raise ModelError(f"it has the input {past!r}, and no output {present!r}")
        if "input_ids" not in self._roles or (logits := self._logits) is None:
            raise ModelError("it is no decoder, since it lacks the input 'input_ids' or the output 'logits'")
        if not self._variables:
            raise ModelError("it keeps no keys and values: export it with its past, as text-generation-with-past")
        if logits.rank != 3 or not isinstance(logits.shape[2], int):
            raise UnsupportedError(f"its logits must be [batch, tokens, vocabulary], got {logits.type}")
        with self.at("the output layer"):
            self._one_at_a_time |= logits.shape[1] == 1  # it gives only the last token's
            super().output("logits", self.cast(wanted_rows(self, logits, self._wanted), F32))
        self.metadata = {}
        if self._one_at_a_time:
            self.metadata[ONE_AT_A_TIME] = ""
        elif "use_cache_branch" in self._roles:  # that branch was traced with one token, so it may have no causal mask
            self.metadata[SEVERAL_IN_DOUBT] = ""
        return self.graph()

    def emit(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if simpler := self._on_cache(op, inputs) or self._on_mask(op, inputs):
            return (simpler,)
        results = super().emit(op, inputs)
        if isinstance(op, View | Cast) and inputs[0] in self._ones:
            self._ones.update(results)
        return results

    def _on_cache(self, op: Op, inputs: Sequence[Value]) -> Value | None:
        """A variable has its time axis outermost. Appending is done in that order, so that it is in place."""
        match op, inputs:
            case Transpose(outer), [Value(op=Transpose(inner), operands=[x])]:
                return self.transpose(x, [inner[axis] for axis in outer])
            case Slice(starts, steps, shape), [x] if shape == x.shape and not any(starts) and set(steps) == {1}:
                return x
            case Concat(axis), [Value(op=Transpose(order), operands=[x]), *rest] if order[axis] == 0:
                if any(x is before for _, before in self._variables.values()):
                    stored = [self.transpose(y, np.argsort(order).tolist()) for y in rest]
                    return self.transpose(self.concat([x, *stored]), order)
        return None

    def _on_mask(self, op: Op, inputs: Sequence[Value]) -> Value | None:
        """Nothing is padded, so the attention mask is all ones."""
        if self._scope.parent or self._ones.isdisjoint(inputs):
            return None
        match op, inputs:
            case Reduce("add", (1,)), [x] if x.dtype in (I32, I64) and x.rank == 2 and x.shape[0] == 1:
                return self.reshape(self.tensor(x.shape[1], x.dtype), [1, 1])
            case Gather(axis), [x, indices] if x in self._ones:
                self._ones.add(y := self.full([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]], 1, x.dtype))
                return y
            case Map("and"), [x, y] if x.dtype == BOOL:
                return self.expand(y if x in self._ones else x, self.broadcast_shape(x.shape, y.shape))
        return None


def _shown(shape: Sequence[Dim | str | None]) -> str:
    return show_shape("?" if size in (None, -1) else str(size) for size in shape)

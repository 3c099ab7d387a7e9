"""A GPU's program as the data that `templates/webgpu.mjs.in` runs.

The file has a digest of its contents, then the program as JSON, then the weights and the variables' first values.
In the JSON a shader, a buffer or a size is its number in a table, so a model's words are never code.
"""

import json
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.aot.texts import tensor_description
from strop.files.contents import hasher
from strop.ir import dims
from strop.ir.dims import Atom, Call, Dim, Symbol
from strop.ir.types import U8, Array, TensorType
from strop.runtime.gpu.limits import Limits
from strop.runtime.gpu.plan import record_bytes
from strop.runtime.gpu.program import MOST_TURNS, Dispatch, GpuProgram, Memory, StatusWord, Transfer
from strop.runtime.program import SEED_MASK, Failure, State

# Instructions in one submission. A browser does not tell a discrete GPU from an integrated one.
MOST_WORK = {"hardware": 1 << 33, "software": 1 << 31}


class Formulas:
    """Each row is computed from earlier rows. Numbers are text, since they may be too large for JSON's."""

    def __init__(self, sizes: Sequence[Symbol], named: Sequence[tuple[Symbol, Dim]]) -> None:
        self.rows: list[list[Any]] = [["size", number] for number in range(len(sizes))]
        self._numbers: dict[Atom | Dim, int] = {symbol: number for number, symbol in enumerate(sizes)}
        for symbol, formula in named:
            self._numbers[symbol] = self.number(formula)

    def number(self, dim: Dim) -> int:
        if dim not in self._numbers:
            terms = [((), dim)] if isinstance(dim, int) else [*dim.terms.items(), ((), dim.constant)]
            self._add(dim, ["sum", *([str(factor), *map(self._atom, atoms)] for atoms, factor in terms if factor)])
        return self._numbers[dim]

    def numbers(self, shape: Sequence[Dim]) -> list[int]:
        return list(map(self.number, shape))

    def _atom(self, atom: Atom) -> int:
        if atom not in self._numbers:
            assert isinstance(atom, Call), f"{atom} is not bound"
            self._add(atom, [atom.kind, self.number(atom.a), self.number(atom.b)])
        return self._numbers[atom]

    def _add(self, key: Atom | Dim, row: list[Any]) -> None:
        self._numbers[key] = len(self.rows)
        self.rows.append(row)


class Encoded:
    """The file is its `pieces`. The module holds the `interface`, since it is needed before the file is read."""

    def __init__(self, program: GpuProgram) -> None:
        (stage,) = program.stages
        self._program, self._data, self.weight_bytes = program, list[Array](), 0
        given = [dim for x in program.inputs for dim in x.type.shape]
        given += [dim for x in program.state for dim in x.type.shape]
        self._sizes = list(dict.fromkeys(filter(None, map(dims.as_symbol, given))))
        self._formulas = formulas = Formulas(self._sizes, stage.named_sizes)
        self._shaders: dict[Any, int] = {}
        self._buffers: dict[object, int] = {}  # by a Memory, or by a weight's place in the store
        self._weights: dict[int, Array] = {}  # by the number of a buffer
        facts = {
            "status": {"buffer": self._buffer(Memory("status")), **{x.name.lower(): x.value for x in StatusWord}},
            "conditions": [
                {"value": formulas.number(x.dim), "exact": x.exact, "details": formulas.numbers(x.details)}
                | {"message": _message(x.failure)}
                for x in stage.conditions
            ],
            "needs": [[self._buffer(memory), formulas.numbers(sizes)] for memory, sizes in stage.needs.items()],
            "uploads": list(map(self._transfer, stage.uploads)),
            "dispatches": list(map(self._dispatch, stage.dispatches)),
            "downloads": list(map(self._transfer, stage.downloads)),
            "results": program.results,
            "variables": [self._variable(number, state) for number, state in enumerate(program.state)],
            "failures": list(map(_message, program.failures)),
            "limits": {"work": MOST_WORK, "turns": MOST_TURNS, "groups": Limits.MOST_GROUPS},
            "seed_mask": str(SEED_MASK),
        }
        facts["weights"] = [{"buffer": number, **self._stored(data)} for number, data in self._weights.items()]
        facts["shaders"] = [{"name": x.name, "text": x.text, "writes": x.writes} for x in self._shaders]
        facts["formulas"] = formulas.rows
        text = json.dumps(facts, separators=(",", ":")).encode()

        self.code_bytes = len(text)
        self.state_bytes = sum(8 if x.initial is None else x.initial.nbytes for x in program.state)
        rooms = [dims.known(sizes) for memory, sizes in stage.needs.items() if memory.kind == "room"]
        self.arena_bytes = None if None in rooms else sum(max(sizes) for sizes in rooms if sizes)
        contents: list[bytes | memoryview] = [text, *(x.data for x in self._data)]
        digest = hasher()
        for piece in contents:
            digest.update(piece)
        self.pieces: list[bytes | memoryview] = [digest.hexdigest().encode(), *contents]
        self.interface = {
            "inputs": [tensor_description(x.name, x.type, self._sizes) for x in program.inputs],
            "outputs": [tensor_description(x.name, x.type, self._sizes) for x in program.outputs],
            "digest": digest.hexdigest(),
            "code_bytes": self.code_bytes,
            "weight_bytes": self.weight_bytes,
        }

    def _buffer(self, memory: Memory) -> int:
        """Equal weights share one. So does an empty weight, with the one that follows it."""
        if memory.kind != "weight":
            return self._buffers.setdefault(memory, len(self._buffers))
        weights, size = self._program.weights, self._program.weight_sizes[memory.number]
        segment, start = place = weights.places[memory.number]
        number = self._buffers.setdefault(place, len(self._buffers))
        if number not in self._weights or self._weights[number].size < size:
            self._weights[number] = weights.segments[segment].data[start : start + size]
        return number

    def _stored(self, array: Array) -> dict[str, int]:
        """Adds it to the file in whole words, as WebGPU copies them."""
        data, start = np.ascontiguousarray(array).reshape(-1).view(U8), self.weight_bytes
        self._data += [data, np.zeros(-data.size % 4, U8)]
        self.weight_bytes += data.size + -data.size % 4
        return {"start": start, "end": self.weight_bytes}

    def _tensor(self, memory: Memory, type_: TensorType) -> dict[str, object]:
        shape = self._formulas.numbers(type_.shape)
        return {"buffer": self._buffer(memory), "shape": shape, "element_bytes": type_.dtype.itemsize}

    def _transfer(self, transfer: Transfer) -> dict[str, object]:
        return {"value": transfer.value, **self._tensor(transfer.memory, transfer.type)}

    def _dispatch(self, dispatch: Dispatch) -> dict[str, object]:
        return {
            "shader": self._shaders.setdefault(dispatch.shader, len(self._shaders)),
            "buffers": list(map(self._buffer, dispatch.memory)),
            "sizes": self._formulas.numbers(dispatch.sizes),
            "groups": self._formulas.number(dispatch.groups),
            "work": self._formulas.number(dispatch.work),
            "turns": self._formulas.number(dispatch.turns),
            "first_failure": dispatch.first_failure,
            "record_bytes": record_bytes(dispatch),
            "undo": dispatch.undo and self._dispatch(dispatch.undo),
        }

    def _variable(self, number: int, state: State) -> dict[str, object]:
        """Zeros are not stored."""
        initial = np.zeros((), np.uint64) if state.initial is None else state.initial
        data = np.ascontiguousarray(initial).reshape(-1).view(U8)
        return {
            "buffer": self._buffer(Memory("variable", number)),
            "sizes": tensor_description(state.name, state.type, self._sizes)["sizes"],
            "is_random_key": state.initial is None,
            "initial": {"shape": initial.shape, "bytes": data.size, **self._stored(data if data.any() else data[:0])},
            "next": self._tensor(*self._program.next_state[number]),
        }


def _message(failure: Failure) -> list[str]:
    """The texts between which the details go."""
    texts = [f"{failure.source}: "]
    for text, field, *_ in string.Formatter().parse(failure.message):
        texts[-1] += text
        if field is not None:
            texts.append("")
    return texts

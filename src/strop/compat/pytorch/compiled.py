"""One ATen graph as a function on PyTorch's tensors.

Weights arrive as arguments, and may change between any two calls. A program that takes them as inputs is always right.
One that has them folded and packed is much faster, and runs only if their fingerprint is the one it was made from.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from strop.builder import GraphBuilder
from strop.compat.pytorch.fingerprints import Fingerprinter
from strop.compat.pytorch.views import split_off_views
from strop.errors import InputError
from strop.formats.pytorch.read import live, read_program
from strop.formats.pytorch.read.layouts import Layouts
from strop.formats.pytorch.read.program import Name, Program, Weight, names_in
from strop.formats.pytorch.read.reader import refuse_missing
from strop.formats.pytorch.read.translation import used_names
from strop.ir.graph import RANDOM_KEY
from strop.ir.types import U64, Array, TensorType
from strop.session import Session

_LOOK_UPS = ("aten.embedding.default", "aten.index_select.default")  # these gain nothing from a table that is folded


@dataclass
class _WeightSet:
    """The weights of one module, as they were last seen. Dynamo shares a graph among all the modules of a class."""

    fingerprint: tuple[bytes, bytes]
    patience: float  # the seconds to run unfolded, with no change, before folding is worth its time
    folded: _Runnable | None = None
    waited: float = 0.0


class _Runnable:
    """A session for the program, and how its inputs and outputs cross to PyTorch."""

    def __init__(self, program: Program, orders: Mapping[str, Sequence[int]], draws: bool, settings: Any) -> None:
        b = GraphBuilder(keeps_composites=True)
        if draws:  # from PyTorch's generator, so that its seed holds, and so that a checkpoint draws the same again
            b.variable(RANDOM_KEY, TensorType(U64, ()))
            b.assign(RANDOM_KEY, b.input(RANDOM_KEY, (), U64))
        with np.errstate(all="ignore"):
            read_program(program, b, orders)
        self._session, self._draws = Session(b.graph(), **settings), draws
        positions = {name: index for index, name in enumerate(program.body.inputs) if name}
        self._inputs = [(positions[x.name], orders.get(x.name)) for x in self._session.inputs[draws:]]
        self._names = [x.name for x in self._session.inputs]

    def __call__(self, arguments: Sequence[Any]) -> dict[str, Array]:
        feeds = [torch.empty((), dtype=torch.int64).random_().numpy().view(U64)] if self._draws else []
        feeds += [_array(arguments[position], order) for position, order in self._inputs]
        return self._session.run(dict(zip(self._names, feeds, strict=True)))


def _array(x: Any, order: Sequence[int] | None) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    if not x.is_cpu:
        raise InputError(f"the back end for torch.compile takes tensors on the CPU, got one on {x.device}")
    array = live.array_of(x)
    array = array.transpose(order) if order else array
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _tensor(array: Array, example: Any, order: Sequence[int] | None) -> Any:
    """Like the example: a number, or a tensor with its strides."""
    if not isinstance(example, torch.Tensor):
        return bool(array) if isinstance(example, bool | torch.SymBool) else array.item()
    if array.dtype.kind == "V" or array.dtype.name.startswith("float8"):  # PyTorch takes none of ml_dtypes' types
        x = torch.from_numpy(array.view(f"i{array.itemsize}")).view(example.dtype)
    else:
        x = torch.from_numpy(array)
    x = torch.view_as_complex(x) if example.is_complex() else x
    x = x.permute(np.argsort(order).tolist()) if order else x
    return x.detach() if x._is_view() else x


class CompiledGraph:
    """`weights` are the positions of the arguments that seldom change. `settings` are for its sessions."""

    def __init__(self, module: Any, weights: Sequence[int], settings: Mapping[str, Any]) -> None:
        self._boxed_call = True  # so AOTAutograd passes the arguments as one list
        computed, self._finish = split_off_views(module)
        walker = live.Walker()
        body = walker.body(module, computed)
        used = used_names(body)
        body.inputs = [name if name in used or name in body.integers else None for name in body.inputs]
        outputs = {f"output {index}": x for index, x in enumerate(body.outputs)}
        self._program, self._settings = Program(body, outputs, examples=walker.examples), settings
        refuse_missing(self._program)

        layouts = Layouts(walker.examples)
        crossing = {name: name for name in body.inputs if name} | {
            k: x.text for k, x in outputs.items() if isinstance(x, Name)
        }
        orders = {key: layouts.order(body.tensors[name]) for key, name in crossing.items() if name in body.tensors}
        self._orders = {key: order for key, order in orders.items() if order != sorted(order)}
        self._outputs = [
            (key, node.meta["val"], self._orders.get(key)) for key, node in zip(outputs, computed, strict=True)
        ]
        self._draws = any(_draws(node) for x in module.modules() for node in x.graph.nodes)

        computed_on = {
            name for call in body.calls if call.target not in _LOOK_UPS for name in names_in([*call.arguments.values()])
        }

        def is_foldable(name: str | None) -> bool:
            x = body.tensors.get(name or "")
            if x is None or name not in computed_on or not all(isinstance(n, int) and n for n in x.shape):
                return False
            return layouts.is_dense(x, layouts.order(x))

        self._weights = [i for i in weights if is_foldable(body.inputs[i])]
        self._sets: dict[tuple[int, ...], _WeightSet] = {}
        self._fingerprinter: Fingerprinter | None = None
        self._folding_time = 0.0

    def __call__(self, arguments: list[Any]) -> Any:
        results = self._run(arguments) if self._outputs else {}
        tensors = [_tensor(results[key], example, order) for key, example, order in self._outputs]
        outputs = self._finish(*arguments, *tensors)
        arguments.clear()  # so that what was saved for the backward pass can be freed
        return outputs

    @cached_property
    def _unfolded(self) -> _Runnable:
        return _Runnable(self._program, self._orders, self._draws, self._settings)

    def _run(self, arguments: Sequence[Any]) -> dict[str, Array]:
        weights = [arguments[i] for i in self._weights]
        if not weights or not all(x.is_cpu for x in weights):
            return self._unfolded(arguments)
        known = self._known(weights)
        if known.folded is None and known.waited >= known.patience:
            self._fold(known, weights)
        if folded := known.folded:
            return folded(arguments)
        unfolded, start = self._unfolded, time.perf_counter()
        results = unfolded(arguments)
        known.waited += time.perf_counter() - start
        return results

    def _known(self, weights: Sequence[Any]) -> _WeightSet:
        """With a folded program only if that was made from these very bytes."""
        if self._fingerprinter is None:
            self._fingerprinter = Fingerprinter([x.nbytes for x in weights], self._settings)
        fingerprint, key = self._fingerprinter(weights), tuple(map(id, weights))
        if (known := self._sets.get(key)) is None:
            known = self._sets[key] = _WeightSet(fingerprint, self._folding_time)
            for x in weights:
                weakref.finalize(x, _forget, weakref.ref(self), key)
        elif known.fingerprint != fingerprint:
            patience = max(2 * known.patience if known.folded else known.patience, self._folding_time)
            known = self._sets[key] = _WeightSet(fingerprint, patience)
        return known

    def _fold(self, known: _WeightSet, weights: Sequence[Any]) -> None:
        start, names = time.perf_counter(), [self._program.body.inputs[i] or "" for i in self._weights]
        constants = {name: Weight(name, partial(live.array_of, x)) for name, x in zip(names, weights, strict=True)}
        program = replace(self._program, weights=constants)
        # Each version of the weights would be another entry in the cache, so only the first goes there.
        settings = {**self._settings, **({"cache": False} if self._folding_time else {})}
        known.folded = _Runnable(program, self._orders, self._draws, settings)
        self._folding_time = time.perf_counter() - start


def _forget(graph: weakref.ref[CompiledGraph], key: tuple[int, ...]) -> None:
    if alive := graph():
        alive._sets.pop(key, None)


def _draws(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return "attention" not in str(node.target)  # it is tagged for its dropout, which its CPU kernel does not have

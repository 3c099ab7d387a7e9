"""Passes PyTorch's tensors to a session and back, without copying them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from strop.builder import GraphBuilder
from strop.compat.pytorch.fingerprints import bytes_at
from strop.errors import InputError, UnsupportedError
from strop.formats.pytorch.read import live, read_program
from strop.formats.pytorch.read.layouts import Layouts
from strop.formats.pytorch.read.program import Name, Program, Weight, names_in
from strop.formats.pytorch.read.reader import refuse_missing
from strop.formats.pytorch.read.translation import used_names
from strop.ir.graph import RANDOM_KEY
from strop.ir.types import U64, Array, TensorType
from strop.session import Session

_LOOK_UPS = ("aten.embedding.default", "aten.index_select.default")  # these gain nothing from a table that is folded


class Traced:
    """The part of an FX graph that gives the `computed` nodes. Each tensor crosses with its axes in memory's order."""

    def __init__(self, module: Any, computed: Sequence[Any]) -> None:
        walker = live.Walker()
        body = walker.body(module, computed)
        used = used_names(body)
        body.inputs = [name if name in used or name in body.integers else None for name in body.inputs]
        outputs = {f"output {index}": x for index, x in enumerate(body.outputs)}
        self.program, self._layouts = Program(body, outputs, examples=walker.examples), Layouts(walker.examples)
        refuse_missing(self.program)
        self.examples = {key: node.meta["val"] for key, node in zip(outputs, computed, strict=True)}
        self.draws = any(_draws(node) for part in module.modules() for node in part.graph.nodes)

        names = {name: name for name in body.inputs if name}
        names |= {key: x.text for key, x in outputs.items() if isinstance(x, Name)}
        orders = {key: self._layouts.order(body.tensors[name]) for key, name in names.items() if name in body.tensors}
        self.orders = {key: order for key, order in orders.items() if order != sorted(order)}
        has_gaps = not all(self._is_dense(name) for name in names_in(body.outputs) if name in body.tensors)
        if has_gaps and any(call.target == "aten.as_strided.default" for call in body.calls):
            raise UnsupportedError("it takes a view by strides, and gives a tensor that has gaps in its memory")

    def _is_dense(self, name: str) -> bool:
        declared = self.program.body.tensors[name]
        return self._layouts.is_dense(declared, self._layouts.order(declared))

    def foldable(self, positions: Sequence[int]) -> list[int]:
        """Those of these inputs that are computed with, and that fill a block of memory of a fixed size."""
        body = self.program.body
        operands = set(names_in([[*call.arguments.values()] for call in body.calls if call.target not in _LOOK_UPS]))

        def is_foldable(name: str | None) -> bool:
            if name not in operands or name not in body.tensors:
                return False
            return all(isinstance(size, int) and size for size in body.tensors[name].shape) and self._is_dense(name)

        return [position for position in positions if is_foldable(body.inputs[position])]


def _draws(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return "attention" not in str(node.target)  # it is tagged for its dropout, which its CPU kernel does not have


class Executable:
    """A session for a traced graph. `constants` are folded into it, by position. It may run only while they live."""

    def __init__(self, traced: Traced, constants: Mapping[int, Any], settings: Mapping[str, Any]) -> None:
        positions = {name: position for position, name in enumerate(traced.program.body.inputs) if name}
        weights = {k: Weight(k, partial(_borrowed, constants[i])) for k, i in positions.items() if i in constants}
        b = GraphBuilder(keeps_composites=True)
        if traced.draws:  # from PyTorch's generator, so that its seed holds and a checkpoint draws the same again
            b.variable(RANDOM_KEY, TensorType(U64, ()))
            b.assign(RANDOM_KEY, b.input(RANDOM_KEY, (), U64))
        with np.errstate(all="ignore"):
            read_program(replace(traced.program, weights=weights), b, traced.orders)
        graph = b.graph()
        if len(graph.results) > len(traced.examples):
            raise UnsupportedError("the graph changes an input in place, though AOTAutograd should have removed that")
        self._traced, self._session = traced, Session(graph, **settings)
        self._inputs = [(x.name, positions[x.name]) for x in self._session.inputs if x.name != RANDOM_KEY]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        orders = self._traced.orders
        feeds = {name: _array(arguments[position], orders.get(name)) for name, position in self._inputs}
        if self._traced.draws:
            feeds[RANDOM_KEY] = torch.empty((), dtype=torch.int64, device="cpu").random_().numpy().view(U64)
        results = self._session.run(feeds)
        return [_tensor(results[key], example, orders.get(key)) for key, example in self._traced.examples.items()]


def _borrowed(x: Any) -> Array:
    """A view of a dense tensor that does not keep it alive, so that a session cannot outlast its module's weights."""
    array = live.array_of(x)
    return np.ndarray(array.shape, array.dtype, bytes_at(x.data_ptr(), x.nbytes), 0, array.strides)


def _array(x: Any, order: Sequence[int] | None) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    if not x.is_cpu:
        raise InputError(f"the back end for torch.compile takes tensors on the CPU, got one on {x.device}")
    array = live.array_of(x)
    array = array.transpose(order) if order else array
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _tensor(array: Array, example: Any, order: Sequence[int] | None) -> Any:
    """Like the example: a number, or a tensor with its type and strides."""
    if not isinstance(example, torch.Tensor):
        return bool(array) if isinstance(example, bool | torch.SymBool) else array.item()
    if example.is_floating_point() and array.itemsize < 4:  # PyTorch takes none of ml_dtypes' types
        x = torch.from_numpy(array.view(f"i{array.itemsize}")).view(example.dtype)
    else:
        x = torch.from_numpy(array)
    x = torch.view_as_complex(x) if example.is_complex() else x
    x = x.permute(np.argsort(order).tolist()) if order else x
    return x.detach().to(example.device)

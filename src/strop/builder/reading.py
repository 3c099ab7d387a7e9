"""Builder methods for readers: what a file may ask for, and what must be known before a graph can be built."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

from strop.builder.core import Core, NeedsInputs
from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.ir import dims
from strop.ir.dims import Symbol
from strop.ir.graph import Value
from strop.ir.spec import Spec
from strop.ir.types import Array, DType


class Reading(Core):
    def given_rank(self, name: str) -> int | None:
        """The rank that `shapes` or `values` gives an input, for a file that declares none."""
        shape = self._values[name].shape if name in self._values else self._shapes.get(name)
        return None if shape is None else len(shape)

    def afford(self, size: int, what: str) -> None:
        """For a reader to call before it fills `size` bytes that the file states, but does not hold."""
        self.budget.allocate(size, what)

    def stated_size(self, shape: Sequence[int], dtype: DType, what: str) -> int:
        """The number of elements of a tensor that a file declares, which is checked before anything is made of it."""
        limits.RANK.check(len(shape), f"the rank of {what}")
        if min(shape, default=0) < 0:
            raise ModelError(f"{what} has the shape {list(shape)}")
        limits.TENSOR.check(dtype.itemsize * math.prod(max(n, 1) for n in shape), f"the size in bytes of {what}")
        return math.prod(shape)

    def nested(self) -> AbstractContextManager[None]:
        """For a reader to enter a function or a body."""
        return self.budget.nested()

    def array(self, value: Value, what: str = "this input") -> Array:
        """The value's elements, for something that decides the graph's structure, such as axes."""
        if value.data is None:
            raise self.needs(value, what)
        return value.data

    def needs(self, value: Value, what: str) -> UnsupportedError:
        """The error that makes a Session build the graph anew for each case of what `value` depends on."""
        values: set[str] = set()
        sizes: set[Symbol] = set()
        inputs = {parameter: name for name, parameter in self._inputs.items()}
        pending, seen = [value], set()
        while pending:
            if (current := pending.pop()) in seen or current.data is not None:
                continue
            seen.add(current)
            if current in inputs:
                values.add(inputs[current])
            elif current in self._stands_for:
                pending.append(self._stands_for[current])
            elif current.node is None:
                return UnsupportedError(f"{what} must not change from one iteration or run to the next")
            else:
                sizes |= current.node.symbols
                binders = [self._binders[symbol] for symbol in current.node.symbols if symbol in self._binders]
                pending += [operand for node in (current.node, *binders) for operand in node.inputs]
        shapes = {name for name, x in self._inputs.items() if sizes & dims.symbols(*x.shape)} - values
        causes = [
            f"the {kind} of {name!r}"
            for kind, names in (("value", values), ("shape", shapes))
            for name in sorted(names)
        ]
        if not causes:
            return UnsupportedError(f"{what} must be a constant")
        message = f"{what} depends on {' and '.join(causes)}, so only a Session can open this model"
        error = NeedsInputs(message, values, shapes)
        error.inputs, error.metadata = tuple(Spec.of(name, x.type) for name, x in self._inputs.items()), self.metadata
        return error

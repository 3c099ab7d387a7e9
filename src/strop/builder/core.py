"""The builder: inputs, constants, and adding a checked, folded, shared node.

Compositions are plain functions that take a builder. The common ones are also bound as methods, at the end.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from strop.builder import (
    arithmetic,
    cases,
    control,
    formulas,
    layers,
    movement,
    narrow,
    random,
    selection,
    sizes,
    symbolic,
)
from strop.builder import weights as origins
from strop.builder.budget import Budget
from strop.builder.scope import Scope
from strop.errors import InputError, ModelError, UnsupportedError
from strop.files import limits
from strop.ir import dims
from strop.ir.case import Case
from strop.ir.dims import MAX_SIZE, Dim, Expr, Symbol
from strop.ir.facts import Facts
from strop.ir.graph import Graph, Node, Value, Variable
from strop.ir.spec import Spec
from strop.ir.types import F32, I64, OBJECT, Array, DType, Quantization, TensorType, is_float
from strop.ops.base import Composite, Op, Rules
from strop.ops.elementwise import Cast, Elementwise, Require
from strop.ops.foreign import Callback
from strop.ops.indexing import Gather, GatherElements, GatherND
from strop.ops.interpreter import compute, infer
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Reshape, View
from strop.ops.quantized import Dequantize, check_quantization
from strop.ops.sizes import Dims

Operand: TypeAlias = "Value | Expr | npt.ArrayLike"

_FREE_TO_FOLD = 1 << 16  # elements; a larger constant is made only from inputs about as large
_LONGEST_SOURCE = 1000  # characters; a nested node's source repeats the names of all those around it


class GraphBuilder:
    """`layout` is that of images, where a layer is not told another.

    `shapes` overrides what `input` is told. `case` answers the questions of `builder/cases.py`.
    `keeps_composites` is for readers and users: a rewrite must not bring a composite back by accident.
    `tracks_weights` is for graphs that may be trained.
    """

    _shortens_formulas = True

    def __init__(
        self,
        *,
        layout: layers.Layout = "NCHW",
        shapes: Mapping[str, Sequence[int | str | None]] | None = None,
        case: Case | None = None,
        keeps_composites: bool = False,
        tracks_weights: bool = False,
    ) -> None:
        layers.channel_axis(layout)  # refuses an unknown one now
        self.layout, self.keeps_composites, self.tracks_weights = layout, keeps_composites, tracks_weights
        self.unnamed_weights = 0
        self.metadata: dict[str, str] = {}
        self.source = ""
        self.budget = Budget()
        self.overridable: tuple[Spec, ...] = ()
        self._shapes, self._case = dict(shapes or {}), case
        self._answers: list[int] = []
        self._tensor_sizes: set[Dim] = set()
        self._scope = Scope()
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._named: dict[str, Value] = {}
        self._symbols: dict[str, Symbol] = {}
        self._binders: dict[Symbol, Node] = {}
        self._stands_for: dict[Value, Value] = {}
        self._small_constants: dict[tuple[TensorType, bytes], Value] = {}
        self._variables: dict[str, tuple[Array | None, Value]] = {}
        self._state: dict[str, Value] = {}
        self._stored_orders: dict[str, tuple[int, ...]] = {}  # of the axes of each variable whose size varies

    def input(
        self,
        name: str,
        shape: Sequence[Dim | str | None],
        dtype: npt.DTypeLike = F32,
        *,
        quantization: Quantization | None = None,
    ) -> Value:
        """A dimension is a size or a name; None, −1, "" and "?" are each a size of its own that varies."""
        if name in self._inputs:
            raise ModelError(f"there are two inputs named {name!r}")
        limits.RANK.check(len(shape), f"the rank of input {name!r}")
        wanted = self._shapes.get(name, shape)
        if len(wanted) != len(shape):
            raise InputError(f"input {name!r} has {len(shape)} dimensions, so it cannot have shape {list(wanted)}")
        given = tuple(self._input_size(dim, f"{name}.{axis}", axis) for axis, dim in enumerate(wanted))
        with self.at(f"input {name!r}"):
            type_ = check_quantization(Rules(), TensorType(np.dtype(dtype), given, quantization))
            self.budget.tensor(type_)
        self._inputs[name] = value = self._parameter(type_, name)
        return self.name(value, name)

    def _input_size(self, dim: Dim | str | None, default_name: str, axis: int) -> Dim:
        if isinstance(dim, Expr):
            return dim
        if dim is not None and not isinstance(dim, str) and dim >= 0:
            return int(dim)
        name = dim if isinstance(dim, str) and dim not in ("", "?") else default_name
        return self._symbols.setdefault(name, Symbol(name, typical=256 if axis else 1)).dim

    def constant(
        self, data: npt.ArrayLike, dtype: npt.DTypeLike | None = None, *, quantization: Quantization | None = None
    ) -> Value:
        """The array is not copied. Python floats become float32."""
        try:
            array = np.asarray(data, dtype)
        except (OverflowError, TypeError, ValueError):
            wanted = "an array" if dtype is None else np.dtype(dtype).name
            raise ModelError(f"{reprlib.repr(data)} cannot be held as {wanted}") from None
        if dtype is None and array.dtype.kind == "f" and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(F32)
        array = array.astype(OBJECT if array.dtype.kind in "US" else array.dtype.newbyteorder("="), copy=False)
        type_ = check_quantization(Rules(), TensorType(array.dtype, array.shape, quantization))
        self.budget.tensor(type_)
        return self._checked_constant(array, type_)

    def _checked_constant(self, array: Array, type_: TensorType) -> Value:
        value = Value(self, type_, data=array)
        if array.size > symbolic.MOST_ELEMENTS or array.dtype.kind == "O":
            return value
        return self._small_constants.setdefault((type_, array.tobytes()), value)

    def tensor(self, x: Operand | Sequence[Dim], dtype: npt.DTypeLike | None = None) -> Value:
        """Anything as a value: an array, a number, a symbolic size or a list of sizes. A value keeps its own type."""
        if isinstance(x, Value):
            if x.owner is not self:
                raise ModelError(f"{x} belongs to another builder")
            return x
        if isinstance(x, Expr) or (isinstance(x, list | tuple) and any(isinstance(dim, Expr) for dim in x)):
            listed: Any = (x,) if isinstance(x, Expr) else tuple(x)
            value = self.add(Dims(listed, () if isinstance(x, Expr) else (len(x),), I64))
            return value if dtype is None or np.dtype(dtype) == I64 else self.add(Cast(np.dtype(dtype)), value)
        return self.constant(x, dtype)  # type: ignore[arg-type]

    def name(self, value: Value, name: str) -> Value:
        """Lets `Session(outputs=...)` ask for the value."""
        if self._scope.parent is None:
            self._named[name] = value
        value.name = value.name or name
        return value

    def output(self, name: str, value: Operand) -> None:
        if name in self._outputs:
            raise ModelError(f"there are two outputs named {name!r}")
        self._outputs[name] = self.name(self._local(self.tensor(value)), name)

    def graph(self) -> Graph:
        if unknown := sorted(self._shapes.keys() - self._inputs.keys()):
            raise InputError(f"there is no input {unknown[0]!r}. The model takes: {', '.join(map(repr, self._inputs))}")
        formulas.choose_typical_lengths(self)
        return Graph(
            parameters=tuple(self._inputs.values()),
            nodes=tuple(self._scope.nodes),
            results=tuple(self._outputs.values()),
            guards=tuple(self._scope.guards),
            result_names=tuple(self._outputs),
            variables=tuple(Variable(name, *start, self._state[name]) for name, start in self._variables.items()),
            named=dict(self._named),
            metadata=dict(self.metadata),
            answers=tuple(self._answers),
            overridable=self.overridable,
        )

    def at(self, source: str) -> AbstractContextManager[None]:
        """Names the place that the nodes added inside come from, in errors now and at run time."""
        return self._at(source)

    @contextmanager
    def _at(self, source: str) -> Iterator[None]:
        if len(source) > _LONGEST_SOURCE:
            source = f"{source[: _LONGEST_SOURCE // 2]} ... {source[-_LONGEST_SOURCE // 2 :]}"
        outer, self.source = self.source, source
        self.budget.visit(source)
        try:
            self.budget.foresee(0)
            yield
        except (ModelError, UnsupportedError) as error:
            if not getattr(error, "located", False):
                error.args = (f"{source}: {error}",)
                error.located = True  # type: ignore[union-attr]
            raise
        finally:
            self.source = outer

    @contextmanager
    def rules(self) -> Iterator[Rules]:
        """For conditions on sizes: `with b.rules() as rules: rules.equal(a, b, "the lengths")`."""
        rules = Rules(self.source or "the graph")
        yield rules
        self._keep_guards(rules)

    def _keep_guards(self, rules: Rules) -> None:
        for guard in rules.guards:
            if guard not in self._scope.guards:
                self._scope.add_guard(guard)
                if self._shortens_formulas:
                    self.facts.learn(guard)

    @property
    def facts(self) -> Facts:
        return self._scope.facts

    def add(self, op: Op, *inputs: Value) -> Value:
        (result,) = self.emit(op, inputs)
        return result

    def composite(self, op: Composite, *inputs: Value) -> Value:
        """A node for the operator, or else its expansion: where this builder keeps none, or to fold constants."""
        inputs = self._dequantized(op, inputs)
        if self.keeps_composites and any(x.data is None for x in inputs):
            return self.add(op, *inputs)
        with self.rules() as rules:
            infer(op, rules, (x.type for x in inputs))
        return op.expand(self, *inputs)

    def emit(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """The results of `op`: constants if they can be known now, or those of an equal earlier node, or new ones."""
        inputs = self._dequantized(op, tuple(inputs))
        if self._shortens_formulas:
            op = formulas.simplified_op(self, op)
            inputs = formulas.aligned(self, inputs) if isinstance(op, Elementwise | MatMul) else inputs
            if isinstance(op, Reshape) and op.shape == inputs[0].shape:
                return inputs
        if (known := self._scope.shared.get((op, inputs))) is None:
            types = self._inferred_types(op, inputs)
            known = narrow.folded(self, op, inputs) or self._fold(op, inputs, types) or self._create(op, inputs, types)
            if self._shortens_formulas:
                known = tuple(formulas.shortened(self, x) for x in known)
            if not isinstance(op, Callback) and any(value.data is None for value in known):
                self._scope.shared[op, inputs] = known
        else:
            self.budget.step(op, ())
        return known

    def _inferred_types(self, op: Op, inputs: tuple[Value, ...]) -> tuple[TensorType, ...]:
        rules = Rules(self.source or "the graph")
        types = infer(op, rules, [value.type for value in inputs])
        self.budget.step(op, types)
        for size in {size for type_ in types for size in type_.shape}.difference(*[x.shape for x in inputs]):
            rules.at_least(size, 0, "a size")
        self._keep_guards(rules)
        return types

    def _dequantized(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """An operator on quantized tensors works on their real values, unless it only moves whole elements."""
        if op.takes_quantized or not any(value.quantization for value in inputs):
            return inputs
        if isinstance(op, View | Concat | Gather | GatherElements | GatherND | Require):
            first, *others = {value.quantization for value in (inputs if isinstance(op, Concat) else inputs[:1])}
            if first and first.axis is None and not others:
                return inputs
        return tuple(self.add(Dequantize(x.quantization), x) if x.quantization else x for x in inputs)

    def _fold(self, op: Op, inputs: tuple[Value, ...], types: tuple[TensorType, ...]) -> tuple[Value, ...] | None:
        # Quantized weights stay as they are, for the integer kernels.
        if len(types) != 1 or op.binds or op.graphs or isinstance(op, Dequantize | Callback):
            return None
        (result,) = types
        shape = dims.known(result.shape)
        if shape is None:
            return None
        arrays = [value.data for value in inputs if value.data is not None]
        if len(arrays) == len(inputs) and next(op.dims(), None) is None:
            if math.prod(shape) > max(_FREE_TO_FOLD, 4 * sum(array.size for array in arrays)):
                return None
            if inputs and narrow.stays_narrow(op, inputs[0]):
                return None
            array = self.evaluated(op, arrays, result, shape)
            folded = self.constant(array, result.dtype, quantization=result.quantization)
            return (origins.folded_from(self, folded, op, inputs),)
        try:
            with self.rules() as rules:
                elements = symbolic.follow(op, inputs, result, self.facts, rules)
        except InputError as error:
            raise ModelError(str(error)) from None
        return None if elements is None else self.emit(Dims(tuple(elements), shape, result.dtype), ())

    def evaluated(self, op: Op, arrays: Sequence[Array], result: TensorType, shape: Sequence[int]) -> Array:
        """An operator's result, now. What would be a bad input at run time is the model's fault here."""
        self.budget.fold(op, arrays, result, shape)
        try:
            return compute(op, arrays, [result])[0]
        except InputError as error:
            raise ModelError(str(error)) from None

    def _create(self, op: Op, inputs: tuple[Value, ...], types: tuple[TensorType, ...]) -> tuple[Value, ...]:
        scope = self._scope
        inputs = tuple([x if x in scope.own else self._local(x) for x in inputs])
        node = Node(op, inputs, self.source or f"node {len(scope.nodes)} ({op.name})")
        node.outputs = tuple([Value(self, type_, node=node) for type_ in types])
        scope.nodes.append(node)
        scope.own.update(node.outputs)
        for symbol in op.binds:
            self._binders[symbol] = node
        return node.outputs

    def _parameter(self, type_: TensorType, name: str = "", scope: Scope | None = None) -> Value:
        value = Value(self, type_, name=name)
        (scope or self._scope).own.add(value)
        return value

    def _local(self, value: Value, scope: Scope | None = None) -> Value:
        """The value as a scope sees it: one from outside comes in through a parameter."""
        scope = scope or self._scope
        if value.data is not None or value in scope.own:
            return value
        if scope.parent is None:
            raise ModelError(f"{value} is not part of this graph: it comes from another builder, branch or loop")
        outer = self._local(value, scope.parent)
        if outer not in scope.captures:
            scope.captures[outer] = self._parameter(outer.type, outer.name, scope)
            self._stands_for[scope.captures[outer]] = outer
        return scope.captures[outer]

    def symbol(self, stem: str, low: int = 0, typical: int = 64) -> Symbol:
        """A new symbol, for an operator to bind."""
        name = next(name for n in range(len(self._symbols), MAX_SIZE) if (name := f"{stem}{n}") not in self._symbols)
        self._symbols[name] = Symbol(name, low, typical=typical)
        return self._symbols[name]

    def operands(self, *operands: Operand) -> list[Value]:
        """Plain numbers and arrays take the type of the first value among the operands."""
        typed = next((x for x in operands if isinstance(x, Value)), None)
        dtype: DType | None = None if typed is None else F32 if typed.quantization else typed.dtype
        if dtype is not None and not is_float(dtype) and any(isinstance(x, float) and x % 1 for x in operands):
            raise ModelError(f"a fraction cannot be combined with {dtype.name}: cast the tensor first")
        return [self.tensor(x, dtype) for x in operands]

    def given_rank(self, name: str) -> int | None:
        """The rank that `shapes` gives an input, for a file that declares none."""
        shape = self._shapes.get(name)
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

    def reshape_as_saved(self, x: Value, shape: Sequence[Dim], constant_name: str) -> Value:
        """`reshape` to a target that a file holds as a constant. A reader's builder adapts it to new input shapes."""
        return self.reshape(x, shape)

    def was_batch(self, size: Dim, now: Dim) -> bool:
        """Whether a file was saved with a batch of `size`, and is being read with one of `now` instead."""
        return False

    @staticmethod
    def quantization(scale: npt.ArrayLike, zero_point: npt.ArrayLike = 0, axis: int | None = None) -> Quantization:
        """real = scale × (stored − zero_point), with one pair for the tensor or one for each index of `axis`."""
        return Quantization.of(scale, zero_point, axis)

    assume = cases.assume
    array = cases.array
    without_ones = cases.without_ones

    dims = sizes.as_dims
    one_dim = sizes.one_dim
    cast = movement.cast
    saturating_cast = movement.saturating_cast
    widened = movement.widened
    restore_type = movement.restore_type
    iota = movement.iota
    positions = movement.positions
    along = movement.along
    full = movement.full
    reshape = movement.reshape
    flatten = movement.flatten
    squeeze = movement.squeeze
    unsqueeze = movement.unsqueeze
    transpose = movement.transpose
    move_axis = movement.move_axis
    expand = movement.expand
    broadcast_shape = formulas.broadcast_shape
    alike = movement.alike
    tile = movement.tile
    narrow = movement.narrow
    slice = movement.slice_axis
    subscript = movement.subscript
    flip = movement.flip
    split = movement.split
    concat = movement.concat
    stack = movement.stack
    pad = movement.pad
    gather = movement.gather
    gather_elements = movement.gather_elements
    gather_nd = movement.gather_nd
    scatter_nd = movement.scatter_nd
    scatter_elements = movement.scatter_elements

    map = arithmetic.map_elements
    where = arithmetic.where
    add_n = arithmetic.add_n
    require = arithmetic.require
    bitcast = arithmetic.bitcast
    quantize = arithmetic.quantize
    dequantize = arithmetic.dequantize
    reinterpret = arithmetic.reinterpret
    clip = arithmetic.clip
    relu = arithmetic.relu
    relu6 = arithmetic.relu6
    leaky_relu = arithmetic.leaky_relu
    hard_sigmoid = arithmetic.hard_sigmoid
    hard_swish = arithmetic.hard_swish
    elu = arithmetic.elu
    softplus = arithmetic.softplus
    sigmoid = arithmetic.sigmoid
    tanh = arithmetic.tanh
    silu = arithmetic.silu
    mish = arithmetic.mish
    gelu = arithmetic.gelu
    reduce = arithmetic.reduce
    sum = arithmetic.reduce_sum
    mean = arithmetic.mean
    arg_reduce = arithmetic.arg_reduce
    cumulate = arithmetic.cumulate
    softmax = arithmetic.softmax
    log_softmax = arithmetic.log_softmax
    normalize = arithmetic.normalize
    matmul = arithmetic.matmul
    convolve = arithmetic.convolve
    convolve_transposed = arithmetic.convolve_transposed
    grouped_by_output = arithmetic.grouped_by_output
    pool = arithmetic.pool
    average_pool = arithmetic.average_pool
    resample = arithmetic.resample

    variable = control.variable
    read = control.read
    assign = control.assign
    callback = control.callback
    branch = control.branch
    loop = control.loop
    while_loop = control.while_loop

    range = selection.arange
    true_positions = selection.true_positions
    nonzero = selection.nonzero
    top_k = selection.top_k
    suppress = selection.suppress
    unique = selection.unique

    draw = random.draw
    random_uniform = random.random_uniform
    random_normal = random.random_normal
    random_choice = random.random_choice

    as_weight = origins.as_weight
    as_statistic = origins.as_statistic
    weights = layers.weights
    conv = layers.conv
    conv_transpose = layers.conv_transpose
    max_pool = layers.max_pool
    avg_pool = layers.avg_pool
    global_avg_pool = layers.global_avg_pool
    global_max_pool = layers.global_max_pool
    resize = layers.resize
    dense = layers.dense
    scale = layers.scale
    batch_norm = layers.batch_norm
    layer_norm = layers.layer_norm
    prelu = layers.prelu

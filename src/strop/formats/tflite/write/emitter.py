"""TFLite's sizes, branches and loops, and the types that tensors have in the file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

from strop.formats.common.write.emitter import Emitter, Handler, Native, constant, native, tensor
from strop.formats.tflite.write.kernels import types_of
from strop.ir.graph import Graph, Operation, Value
from strop.ir.types import I8, I32, OBJECT, U8, TensorType
from strop.ops.base import Op
from strop.ops.control import CONDITION, If, Loop
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.movement import Reshape

RESOURCE = TensorType(OBJECT, ())  # told from a string by its identity


def as_signed(type_: TensorType) -> TensorType:
    """uint8 as the int8 that stands for the same real numbers."""
    if type_.dtype != U8 or (q := type_.quantization) is None:
        return type_
    return TensorType(I8, type_.shape, replace(q, zero_point=q.zero_point - I32.type(128)))


class LiteEmitter(Emitter):
    """If `signed`, quantized uint8 tensors are int8 between the inputs and the outputs."""

    SIZE = I32
    HANDLERS: ClassVar[dict[type[Operation], Handler]] = {}

    def __init__(self, *, signed: bool) -> None:
        super().__init__()
        self.signed = signed
        self.stored: dict[Value, Value | None] = {}  # the integers behind a float tensor

    def held(self, type_: TensorType) -> TensorType:
        return as_signed(type_) if self.signed else type_

    def stored_constant(self, old: Value) -> Value:
        assert old.data is not None
        type_ = self.held(old.type)
        return tensor(type_, old.name, data=old.data if type_ is old.type else (old.data ^ U8.type(128)).view(I8))

    def lacks(self, op: Op, inputs: Sequence[Value]) -> str | None:
        if (types := types_of(op)) is None:
            return None
        dtypes = [inputs[isinstance(op, Where)].dtype, *([op.dtype] if isinstance(op, Cast) else [])]
        return next((f"{op.name} with {dtype.name}" for dtype in dtypes if dtype not in types), None)

    def shape_of(self, x: Value) -> Value:
        return self.add("SHAPE", TensorType(I32, (x.rank,)), x, outType=2)

    def close(self, parameters: Iterable[Value], results: Iterable[Value]) -> Graph:
        for node in self.nodes:  # most are about to go, and their integers stand for the same numbers
            if native(node).code == "DEQUANTIZE":
                node.inputs[0].name = node.inputs[0].name or node.outputs[0].name
        return super().close(parameters, results)

    def duplicate(self, x: Value) -> Value:
        return self.emit(Reshape(x.shape), x)

    def control(self, op: Operation, types: Sequence[TensorType], inputs: Sequence[Value]) -> Sequence[Value]:
        condition, *arguments = inputs
        if isinstance(op, Loop):
            return self._loop(op, types, condition, arguments)
        assert isinstance(op, If)
        (then, otherwise), arguments = self.branches(op, arguments)
        options = {"thenSubgraphIndex": then, "elseSubgraphIndex": otherwise}
        return self.node(Native("IF", options), types, [condition, *arguments])

    def _loop(self, op: Loop, types: Sequence[TensorType], go: Value, arguments: list[Value]) -> Sequence[Value]:
        """WHILE passes on a counter, the condition, the stacks, the arguments, sizes from outside and the limit."""
        inner, counter = self.inner(), tensor(TensorType(I32, (1,)))
        inner.bind(op.iteration, counter)
        stacks, parameters = [tensor(x) for x in types[op.carried :]], inner.parameters(op.body.parameters)
        again, *results = inner.translate(op.body, parameters)
        filled = [inner._with_row(*pair, op) for pair in zip(stacks, results[op.carried :], strict=True)]
        changed = inner.distinct([inner.size(op.iteration.dim + 1), again, *filled, *results[: op.carried]])
        limit = [] if op.limit is None else [self.size(op.limit)]
        unchanged = [*parameters[op.carried :], *inner.captured.values(), *(tensor(x.type) for x in limit)]
        state = [counter, tensor(CONDITION), *stacks, *parameters[: op.carried], *unchanged]
        options = {
            "condSubgraphIndex": self.inner()._condition(state, limited=bool(limit)),
            "bodySubgraphIndex": inner.close(state, [*changed, *unchanged]),
        }
        empty = [self.expand(constant(0, x.dtype, x.quantization), x.shape) for x in stacks]
        first = [self.size(0), go, *empty, *arguments, *(self.size(symbol.dim) for symbol in inner.captured), *limit]
        last = self.node(Native("WHILE", options), [x.type for x in state], first)[2:]
        return [*last[len(stacks) :][: op.carried], *last[: len(stacks)]]

    def _with_row(self, stack: Value, row: Value, op: Loop) -> Value:
        start = self.sizes([op.iteration.dim, *[0] * row.rank])
        return self.add("DYNAMIC_UPDATE_SLICE", stack.type, stack, self.reshape(row, (1, *row.shape)), start)

    def _condition(self, like: Sequence[Value], *, limited: bool) -> Graph:
        counter, go, *rest = state = [tensor(x.type) for x in like]
        if limited:
            go = self.emit(Map("and"), go, self.reshape(self.emit(Map("less"), counter, rest[-1]), ()))
        return self.close(state, self.distinct([go]))


handles = LiteEmitter.handles

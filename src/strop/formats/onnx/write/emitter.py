"""ONNX's sizes, branches and loops."""

from collections.abc import Sequence
from typing import ClassVar

from strop.formats.common.write.emitter import ABSENT, Emitter, Handler, Native, tensor
from strop.ir.graph import Operation, Value
from strop.ir.types import I64, Array, TensorType
from strop.ops.control import CONDITION, If, Loop


class OnnxEmitter(Emitter):
    """A subgraph reads from outside by name. Here such values are its last parameters, which the option counts."""

    SIZE = I64
    HANDLERS: ClassVar[dict[type[Operation], Handler]] = {}

    def __init__(self) -> None:
        super().__init__()
        self.over_own_range: dict[Value, Sequence[Value]] = {}
        self.block_matrices: dict[object, tuple[Array, Array]] = {}  # the codes and the scales, by content

    def shape_of(self, x: Value) -> Value:
        return self.add("Shape", TensorType(I64, (x.rank,)), x)

    def duplicate(self, x: Value) -> Value:
        return self.add("Identity", x.type, x)

    def control(self, op: Operation, types: Sequence[TensorType], inputs: Sequence[Value]) -> Sequence[Value]:
        condition, *arguments = inputs
        if isinstance(op, If):
            (then, otherwise), arguments = self.branches(op, arguments)
            options = {"then_branch": then, "else_branch": otherwise, "captured": len(arguments)}
            return self.node(Native("If", options), types, [condition, *arguments])
        assert isinstance(op, Loop)
        inner, iteration = self.inner(), tensor(TensorType(I64, ()))
        inner.bind(op.iteration, iteration)
        parameters = inner.parameters(op.body.parameters)
        results = inner.distinct(inner.translate(op.body, parameters))
        body = inner.close([iteration, tensor(CONDITION), *parameters, *inner.captured.values()], results)
        arguments += [self.size(symbol.dim) for symbol in inner.captured]
        limit = ABSENT if op.limit is None else self.reshape(self.size(op.limit), ())
        loop = Native("Loop", {"body": body, "captured": len(arguments) - op.carried})
        return self.node(loop, types, [limit, condition, *arguments])


handles = OnnxEmitter.handles

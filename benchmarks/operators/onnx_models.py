"""Writes the ONNX model of a case."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from benchmarks.operators.case import Case, label_of
from benchmarks.operators.operands import Operand

_JUDGING = ("tolerance", "steps", "random")


@dataclass(frozen=True)
class OnnxCase:
    """The nodes read the operands as x0, x1 and so on. What is no Operand is a constant, or left out if it is None."""

    operators: tuple[str, ...]
    operands: Sequence[Any]
    attributes: dict[str, Any]  # one that is long to make may be a function
    outputs: Sequence[str]
    opset: int | None = None
    text: str = ""  # the nodes in ONNX's text form, if there are several
    judging: dict[str, Any] = field(default_factory=dict)
    other_shapes: Sequence[tuple[int, ...]] | None = None  # the sizes that differ from these are free

    def ready(self) -> Case:
        return Case("ONNX", self.operators, label_of(self.operands, self.attributes), self._build, **self.judging)

    def _nodes(self) -> Sequence[onnx.NodeProto]:
        if self.text:
            return onnx.parser.parse_graph(f"g () => () {{ {self.text} }}").node
        domain, _, name = self.operators[0].rpartition(".")
        inputs = ["" if x is None else f"x{i}" for i, x in enumerate(self.operands)]
        attributes = {key.rstrip("_"): x() if callable(x) else x for key, x in self.attributes.items()}
        return [helper.make_node(name, inputs, self.outputs, domain=domain, **attributes)]

    def _build(self) -> tuple[bytes, list[np.ndarray]]:
        rng, inputs, arrays, constants = np.random.default_rng(0), [], [], []
        for i, x in enumerate(self.operands):
            if isinstance(x, Operand) and not x.constant:
                arrays.append(x.array(rng))
                others = self.other_shapes[i] if self.other_shapes else x.shape
                shape = [size if size == other else f"n{size}" for size, other in zip(x.shape, others, strict=True)]
                inputs.append(helper.make_tensor_value_info(f"x{i}", type_number(x.dtype), shape))
            elif x is not None:
                constants.append(
                    numpy_helper.from_array(x.array(rng) if isinstance(x, Operand) else _array(x), f"x{i}")
                )
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs if name]
        graph = helper.make_graph(self._nodes(), "case", inputs, outputs, constants)
        opsets = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}
        if self.opset:
            opsets[self.operators[0].rpartition(".")[0]] = self.opset
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        return helper.make_model(graph, ir_version=10, opset_imports=imports).SerializeToString(), arrays


def _array(data: Any) -> np.ndarray:
    """Python's numbers become float32 or int64."""
    array = np.asarray(data)
    return array.astype("float32") if array.dtype == float and not isinstance(data, np.ndarray | np.generic) else array


def type_number(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def node(name: str, /, *operands: Any, outputs: int = 1, opset: int | None = None, **attributes: Any) -> OnnxCase:
    judging = {key: attributes.pop(key) for key in _JUDGING if key in attributes}
    return OnnxCase((name,), operands, attributes, [f"y{i}" for i in range(outputs)], opset, judging=judging)


def nodes(names: str, text: str, *operands: Any) -> OnnxCase:
    """For operators that cannot run alone. The result is `y`."""
    return OnnxCase(tuple(names.split()), operands, {}, ["y"], text=text)


def with_free_sizes(case: OnnxCase, other: OnnxCase) -> OnnxCase:
    return replace(case, other_shapes=[x.shape if isinstance(x, Operand) else () for x in other.operands])

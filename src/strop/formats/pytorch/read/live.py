"""From PyTorch's own objects to a Program. Only those who have PyTorch import this."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from strop.errors import UnsupportedError
from strop.formats.pytorch.read.program import Body, Call, Declared, Name, Program, Size, Weight
from strop.formats.pytorch.read.signature import Tree, input_paths, named_outputs
from strop.ir.dims import MAX_SIZE
from strop.ir.types import Array, DType, dtype_named
from strop.runtime.dlpack import view_of

_STORED = ("PARAMETER", "BUFFER", "CONSTANT_TENSOR")
_srepr = functools.lru_cache(4096)(sympy.srepr)


def array_of(tensor: Any) -> Array:
    """A view, if the tensor is in main memory."""
    if type(tensor.data) is not torch.Tensor or tensor.is_meta:
        raise UnsupportedError(f"a tensor must be a plain torch.Tensor that has data, got {type(tensor.data).__name__}")
    if tensor._is_zerotensor():  # a gradient that has no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    return view_of("a tensor", tensor.detach().cpu().resolve_conj().resolve_neg())


def _dtype(dtype: Any) -> DType:
    try:
        return dtype_named(str(dtype).removeprefix("torch."))
    except AttributeError:
        raise UnsupportedError(f"it has a tensor of type {dtype}, which strop does not have") from None


def target_name(target: Any) -> str:
    """As a file has it, without "torch.ops."."""
    return f"{target.__module__}.{target.__name__}".removeprefix("torch._ops.").removeprefix("torch.ops.")


class Walker:
    """Turns FX graphs into bodies."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}

    def _size(self, size: Any) -> Size:
        if isinstance(size, int) or size.node.expr.is_Integer:
            return int(size if isinstance(size, int) else size.node.expr)
        if size.node.expr.is_Symbol and size.node.hint is not None:
            self.examples[size.node.expr.name] = int(size.node.hint)
        return str(_srepr(size.node.expr))

    def _declare(self, body: Body, name: str, example: Any) -> None:
        if isinstance(example, torch.Tensor):
            if example.layout != torch.strided:
                raise UnsupportedError("it has a sparse tensor")
            shape, strides = (tuple(map(self._size, sizes)) for sizes in (example.shape, example.stride()))
            body.tensors[name] = Declared(_dtype(example.dtype), shape, strides, self._size(example.storage_offset()))
        elif isinstance(example, torch.SymInt):
            body.integers[name] = self._size(example)

    def body(self, module: Any, outputs: Sequence[Any] | None = None) -> Body:
        """`outputs` are nodes to give in place of the graph's own."""
        body = Body()
        values: dict[Any, Any] = {}  # each node as an argument

        def argument(x: Any) -> Any:
            if isinstance(x, torch.fx.Node):
                return values[x]
            return list(map(argument, x)) if isinstance(x, list | tuple) else x

        def named(name: str, example: Any) -> Any:
            if isinstance(example, list | tuple):
                return [named(f"{name}.{index}", item) for index, item in enumerate(example)]
            self._declare(body, name, example)
            return None if example is None else Name(name)

        for node in module.graph.nodes:
            example = node.meta.get("val")
            if node.op == "placeholder":
                varies = isinstance(example, torch.Tensor | torch.SymInt)
                values[node] = named(node.name, example) if varies else example
                body.inputs.append(node.name if varies else None)
            elif node.op == "get_attr":
                values[node] = self._attribute(body, node.name, operator.attrgetter(node.target)(module))
            elif node.op == "output":
                given = argument(node.args[0] if outputs is None else outputs)
                body.outputs = given if isinstance(given, list) else [given]
            elif node.op != "call_function":
                raise UnsupportedError(f"its node {node.name!r} is a {node.op}, and not an operator")
            elif node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            else:
                results = values[node] = named(node.name, example)
                names = [x.text if x else None for x in _flattened(results)]
                arguments = {key: argument(x) for key, x in _arguments(node)}
                body.calls.append(Call(node.name, target_name(node.target), arguments, names))
        return body

    def _attribute(self, body: Body, name: str, value: Any) -> Any:
        if isinstance(value, torch.fx.GraphModule):
            return self.body(value)
        if not isinstance(value, torch.Tensor):
            return value
        self._declare(body, name, value)
        with unset_fake_temporarily():  # a back end is called while tensors are being faked
            body.constants[name] = np.array(array_of(value))
        return Name(name)


def _flattened(results: Any) -> list[Name | None]:
    return [x for item in results for x in _flattened(item)] if isinstance(results, list) else [results]


def _arguments(node: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(node.target, torch._ops.OpOverload):
        names = [argument.name for argument in node.target._schema.arguments]
    else:
        names = list(map(str, range(len(node.args))))
    return [*zip(names, node.args, strict=False), *node.kwargs.items()]


def _tree(spec: Any) -> Tree | None:
    if spec is None or spec.is_leaf():
        return None
    return Tree(list(map(_tree, spec.children())), getattr(spec.context, "_fields", spec.context))


def _bound(end: Any, default: int) -> int:
    return int(end) if isinstance(end, sympy.Integer) else default


def program_of(exported: Any) -> Program:
    """Of a torch.export.ExportedProgram. Its weights are views of the module's tensors."""
    walker, signature = Walker(), exported.graph_signature
    body = walker.body(exported.graph_module)
    program, fed, returned = Program(body, {}, examples=walker.examples), [], []
    tensors = {**exported.constants, **exported.state_dict}
    for spec, name in zip(signature.input_specs, body.inputs, strict=True):
        if spec.kind.name in _STORED and name is not None:
            load = functools.partial(array_of, tensors[spec.target])
            program.weights[name] = Weight(spec.target, load, spec.kind.name == "PARAMETER")
        elif spec.kind.name == "USER_INPUT":
            fed.append(name)
        else:
            raise UnsupportedError(f"it has an input of a kind that strop does not read: {spec.kind.name.lower()}")
    filled = {x.name: name for name, x in program.weights.items()}
    for spec, output in zip(signature.output_specs, body.outputs, strict=True):
        if spec.kind.name.endswith("_MUTATION"):
            program.updates[spec.target if spec.kind.name.startswith("USER") else filled[spec.target]] = output
        else:
            returned.append(output)

    call = exported.module_call_graph[0].signature
    program.outputs = named_outputs(_tree(call.out_spec), returned)
    program.paths = input_paths(_tree(call.in_spec), call.forward_arg_names or [], fed)
    for symbol, ends in exported.range_constraints.items():
        program.ranges[str(symbol)] = _bound(ends.lower, 0), _bound(ends.upper, MAX_SIZE)
    program.guards, program.metadata = exported._guards_code, {"producer": f"PyTorch {torch.__version__}"}
    return program

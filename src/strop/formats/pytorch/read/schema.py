"""From the JSON that torch.export.save writes to a Program. Anything may be missing, or of another type."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.formats.common.registry import refuse_newer
from strop.formats.pytorch.read.program import Body, Call, Declared, Name, Program, Size, Weight
from strop.formats.pytorch.read.signature import Tree, input_paths, named_outputs
from strop.ir.dims import MAX_SIZE
from strop.ir.types import dtype_named

T = TypeVar("T")

_SCHEMA = 8  # a later minor version only adds fields
_STRIDED = 7
_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1))
_DTYPES |= {10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 34: "uint32", 35: "uint64"}
_DTYPES |= {29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz"}
_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")

_ITEMS = {  # the kind of each item, for the arguments that are lists
    **{f"as_{kind}s": f"as_{kind}" for kind in ("tensor", "int", "float", "string", "bool")},
    **{f"as_sym_{kind}s": f"as_sym_{kind}" for kind in ("int", "float", "bool")},
    "as_optional_tensors": "as_optional_tensor",
    "as_nested_tensors": "as_tensors",
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
}
_UNIONS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
_ENUMS = ("as_scalar_type", "as_memory_format", "as_layout")
_UPDATES = {
    "buffer_mutation": "buffer_name",
    "parameter_mutation": "parameter_name",
    "user_input_mutation": "user_input_name",
}


def checked(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        raise ModelError(f"{what} must be of type {kind.__name__}, got {reprlib.repr(value)}")
    return value


def member(record: Any, key: str, kind: type[T], default: T | None = None) -> T:
    value = checked(record, dict, f"what holds {key!r}").get(key)
    return checked(default if value is None else value, kind, repr(key))


def _choice(union: Any) -> tuple[str, Any]:
    """A union is an object with one key."""
    if len(checked(union, dict, "a union")) != 1:
        raise ModelError(f"a union must have one key, got {reprlib.repr(union)}")
    ((kind, value),) = union.items()
    return kind, value


def _size(union: Any, examples: dict[str, int]) -> Size:
    kind, value = _choice(union)
    if kind != "as_expr":
        return checked(value, int, "a size")
    text = member(value, "expr_str", str)
    if (symbol := _SYMBOL.fullmatch(text)) and (hint := member(value, "hint", dict, {})):
        examples[symbol[1]] = member(hint, "as_int", int)
    return text


def declared(meta: Any, examples: dict[str, int]) -> Declared:
    if (code := member(meta, "dtype", int)) not in _DTYPES:
        raise UnsupportedError(f"it has a tensor of PyTorch's type number {code}, which strop does not have")
    if member(meta, "layout", int) != _STRIDED:
        raise UnsupportedError("it has a sparse tensor")
    limits.RANK.check(len(member(meta, "sizes", list)), "the rank of a tensor")
    shape, strides = (tuple(_size(x, examples) for x in member(meta, key, list)) for key in ("sizes", "strides"))
    if len(shape) != len(strides):
        raise ModelError(f"a tensor has {len(shape)} sizes and {len(strides)} strides")
    return Declared(dtype_named(_DTYPES[code]), shape, strides, _size(meta.get("storage_offset"), examples))


class _Parser:
    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        self._depth = self._count = 0

    def argument(self, union: Any) -> Any:
        return self._argument(*_choice(union))

    def _argument(self, kind: str, value: Any, *, inner: bool = False) -> Any:
        if kind in _ITEMS:
            return [self._argument(_ITEMS[kind], item) for item in checked(value, list, kind)]
        if kind in _UNIONS and not inner:
            return self._argument(*_choice(value), inner=True)
        match kind:
            case "as_none" | "as_device":
                return None
            case "as_tensor":
                return Name(member(value, "name", str))
            case "as_name":
                return Name(checked(value, str, kind))
            case "as_float" if value in ("Infinity", "-Infinity", "NaN") or type(value) is float:
                return float(value)
            case "as_float":
                return float(checked(value, int, kind))
            case "as_bool":
                return checked(value, bool, kind)
            case "as_string" | "as_operator":
                return checked(value, str, kind)
            case "as_graph":
                return self.body(member(value, "graph", dict))
            case _ if kind == "as_int" or kind in _ENUMS:
                return checked(value, int, kind)
        raise UnsupportedError(f"it has an argument of a kind that strop does not read: {kind[:100]}")

    def names(self, unions: list[Any]) -> list[str | None]:
        """Of a body's inputs or a call's results, with lists spread out."""
        listed = [item for x in map(self.argument, unions) for item in (x if isinstance(x, list) else [x])]
        return [item.text if isinstance(item, Name) else None for item in listed]

    def body(self, graph: dict[str, Any]) -> Body:
        nodes = member(graph, "nodes", list)
        self._depth, self._count = self._depth + 1, self._count + len(nodes)
        limits.NESTING.check(self._depth, "the depth of nested bodies")
        limits.NODES.check(self._count, "the number of nodes")
        body = Body(
            self.names(member(graph, "inputs", list)),
            list(map(self._call, nodes)),
            list(map(self.argument, member(graph, "outputs", list))),
            {name: declared(meta, self.examples) for name, meta in member(graph, "tensor_values", dict).items()},
            {name: _size(size, self.examples) for name, size in member(graph, "sym_int_values", dict).items()},
        )
        self._depth -= 1
        return body

    def _call(self, node: Any) -> Call:
        results, arguments = self.names(member(node, "outputs", list)), {}
        target = member(node, "target", str)
        for position, given in enumerate(member(node, "inputs", list)):
            key = member(given, "name", str)  # only an operator with a schema has names that count
            arguments[key if key and target.startswith("torch.ops.") else str(position)] = self.argument(
                given.get("arg")
            )
        name = member(node, "name", str, next(filter(None, results), ""))
        return Call(name, target.removeprefix("torch.ops."), arguments, results)


def _embedded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text  # some contexts are plain names


def _tree(spec: Any, tuples: Mapping[str, Any], depth: int = 0) -> Tree | None:
    limits.NESTING.check(depth, "the depth of nested inputs or outputs")
    if checked(spec, dict, "a tree").get("type") is None:
        return None
    context = spec.get("context")
    if isinstance(context, str):
        context = member(tuples[context], "field_names", list) if context in tuples else _embedded(context)
    return Tree([_tree(child, tuples, depth + 1) for child in member(spec, "children_spec", list)], context)


def _trees(module: Any) -> tuple[Tree | None, Tree | None, list[str]]:
    """Of the inputs and of the outputs, and the names of the parameters of `forward`."""
    entries = member(module, "module_call_graph", list)
    if not entries or not (signature := member(entries[0], "signature", dict, {})):
        return None, None, []
    trees, tuples = [], member(module, "treespec_namedtuple_fields", dict, {})
    for key in ("in_spec", "out_spec"):
        match _embedded(member(signature, key, str)):
            case [_, spec]:
                trees.append(_tree(spec, tuples))
            case _:
                raise ModelError(f"{key!r} must be JSON with a version and a tree")
    return trees[0], trees[1], [checked(x, str, "a name") for x in member(signature, "forward_arg_names", list, [])]


def _range(constraint: Any) -> tuple[int, int]:
    return member(constraint, "min_val", int, 0), member(constraint, "max_val", int, MAX_SIZE)


def parse_program(document: dict[str, Any], weight: Callable[[str], Weight]) -> Program:
    if (version := member(member(document, "schema_version", dict), "major", int)) < _SCHEMA:
        raise UnsupportedError(f"it has the schema {version}: save it again with a newer PyTorch")
    refuse_newer("the schema", version, _SCHEMA)
    module, parser = member(document, "graph_module", dict), _Parser()
    body, signature = parser.body(member(module, "graph", dict)), member(module, "signature", dict)
    specs = [list(map(_choice, member(signature, key, list))) for key in ("input_specs", "output_specs")]
    if (len(specs[0]), len(specs[1])) != (len(body.inputs), len(body.outputs)):
        raise ModelError("its signature and its graph have different numbers of inputs or outputs")

    program, fed, returned = Program(body, {}, examples=parser.examples), [], []
    for (kind, spec), name in zip(specs[0], body.inputs, strict=True):
        if kind in ("parameter", "buffer", "tensor_constant") and name is not None:
            program.weights[name] = weight(member(spec, f"{kind}_name", str))
        elif kind in ("user_input", "constant_input"):
            fed.append(name)
        else:
            raise UnsupportedError(f"it has an input of a kind that strop does not read: {kind[:100]}")
    filled = {x.name: name for name, x in program.weights.items()}
    for (kind, spec), output in zip(specs[1], body.outputs, strict=True):
        if kind in _UPDATES and isinstance(output, Name):
            target = member(spec, _UPDATES[kind], str)
            program.updates[target if kind == "user_input_mutation" else filled.get(target, target)] = output
        else:
            returned.append(output)

    inputs, outputs, parameters = _trees(module)
    program.outputs, program.paths = named_outputs(outputs, returned), input_paths(inputs, parameters, fed)
    program.ranges = {name: _range(x) for name, x in member(document, "range_constraints", dict).items()}
    program.guards = [checked(guard, str, "a guard") for guard in member(document, "guards_code", list, [])]
    program.metadata = {"producer": f"PyTorch {member(document, 'torch_version', str, '')}".strip()}
    return program

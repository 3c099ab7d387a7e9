"""Subgraphs, variables and hash tables."""

from tests.formats.tflite.models import Graph, Tensor, const, fed, op
from tests.formats.tflite.oracle import Case, floats, seed, x

seed(0)

F32 = "float32"


def function(body, *parameters):
    """A subgraph. Each parameter is a type and a shape."""
    inputs = [Tensor(*parameter) for parameter in parameters]
    made = body(*inputs)
    return Graph(made, inputs) if isinstance(made, list) else Graph(made.outputs, inputs, made.effects)


def _if(flag):
    then = function(lambda a: [op("ADD", a, a)], (F32, (3,)))
    otherwise = function(lambda a: [op("CONCATENATION", a, floats(2), axis=0)], (F32, (3,)))
    return op("IF", fed([flag]), x(3), out=F32, thenSubgraphIndex=then, elseSubgraphIndex=otherwise)


def _while(count, body, *inputs):
    """`body` maps the inputs to their next values, `count` times."""
    types = [("int32", ()), *((tensor.dtype, tensor.shape) for tensor in inputs)]
    condition = function(lambda i, *_: [op("GREATER", i, 0, out=bool)], *types)
    step = function(lambda i, *rest: [op("SUB", i, 1), *body(*rest)], *types)
    out = [Tensor(*type_) for type_ in types]
    return op("WHILE", fed(count), *inputs, out=out, condSubgraphIndex=condition, bodySubgraphIndex=step)


def _handle(name):
    return op("VAR_HANDLE", out="RESOURCE", container="", sharedName=name)


def _read(handle, shape=(3,)):
    return op("READ_VARIABLE", handle, out=Tensor(F32, shape))


def once(*effects):
    return op("CALL_ONCE", out=[], initSubgraphIndex=Graph([], [], effects))


def _add_to(handle, amount):
    return op("ASSIGN_VARIABLE", handle, op("ADD", _read(handle), amount), out=[])


def accumulator(first):
    """Adds its input to a variable, and gives the sum."""
    start = once(op("ASSIGN_VARIABLE", _handle("sum"), first, out=[]))
    return Graph([_read(handle := _handle("sum"))], effects=[start, _add_to(handle, x(3))])


def _assigned_in_branch():
    then = function(lambda a: Graph([op("NEG", a)], effects=[_add_to(_handle("v"), a)]), (F32, (3,)))
    otherwise = function(lambda a: [op("ABS", a)], (F32, (3,)))
    branch = op("IF", fed(True), x(3), out=F32, thenSubgraphIndex=then, elseSubgraphIndex=otherwise)
    return Graph([branch, _read(_handle("v"))], effects=[once(op("ASSIGN_VARIABLE", _handle("v"), floats(3), out=[]))])


def _table(keys, values, queries, missing):
    def handle():
        types = {"keyDtype": 5, "valueDtype": 4} if keys.dtype == object else {"keyDtype": 4, "valueDtype": 5}
        return op("HASHTABLE", out=Tensor("RESOURCE", (1,)), tableId=1, **types)

    results = [
        op("HASHTABLE_FIND", handle(), queries, missing, out=values.dtype),
        op("HASHTABLE_SIZE", handle(), out="int64"),
    ]
    return Graph(results, effects=[once(op("HASHTABLE_IMPORT", handle(), keys, values, out=[]))])


_NUMBERS, _WORDS = const([7, -2, 40], "int64"), const(["seven", "", "forty"])
_DOUBLING = function(lambda a: [op("ADD", a, a)], (F32, (3,)))

CASES = [
    Case(_if(True), "then"),
    Case(_if(False), "else"),
    Case(_while(3, lambda h, w: [op("TANH", op("FULLY_CONNECTED", h, w, None)), w], x(2, 4), const(floats(4, 4)))),
    Case(_while(4, lambda a: [op("CONCATENATION", a, a, axis=0)], x(2)), "growing"),
    Case(_while(0, lambda a: [op("NEG", a)], x(2)), "never"),
    Case(op("STABLEHLO_COMPOSITE", x(3), name="double", compositeAttributes=[0], decompositionSubgraphIndex=_DOUBLING)),
    Case(accumulator(floats(3)), runs=3),
    Case(accumulator(op("DEQUANTIZE", const([1, 2, 3], "int8", q=(0.5, 1)), out=F32)), runs=2),
    Case(_assigned_in_branch(), runs=3),
    Case(_table(_NUMBERS, _WORDS, fed([40, 3, 7, -2], "int64"), const(["none"])), "to text"),
    Case(_table(_WORDS, _NUMBERS, fed(["forty", "six", "seven"]), const([-1], "int64")), "from text"),
    Case([op(name, fed(["a", "bc", "d"]), ["bc"], out=bool) for name in ("EQUAL", "NOT_EQUAL")], "text"),
]

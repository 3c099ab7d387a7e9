"""The elementwise functions that LiteRT has, and the types that its kernels take."""

from strop.formats.common.write.operators import Layer, Segments
from strop.ir.graph import Operation
from strop.ir.types import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, DType
from strop.ops.composites import Random
from strop.ops.elementwise import Bitcast, Cast, Map, Where
from strop.ops.indexing import Gather, GatherND
from strop.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from strop.ops.ordering import TopK
from strop.ops.quantized import Dequantize, Quantize, Reinterpret
from strop.ops.reduction import ArgReduce, Cumulate, Reduce
from strop.ops.sizes import Iota

Types = tuple[DType, ...]
_FLOAT, _NARROW, _WIDE = (F32,), (I32, F32), (I32, I64, F32)
_MOVED = (I8, U8, I16, *_WIDE)
_BITS = (I8, U8, I16, U16, I32, U32)

FUNCTIONS: dict[str, tuple[str, Types]] = {
    **{x: (x.upper(), _FLOAT) for x in ("sqrt", "exp", "log", "sin", "cos", "tanh", "gelu", "atan2")},
    **{x: (x.upper(), _FLOAT) for x in ("floor", "ceil", "round")},
    **{x: (x.upper(), _NARROW) for x in ("abs", "sign", "div", "floor_div", "pow")},
    **{x: (x.upper(), _WIDE) for x in ("neg", "add", "sub", "mul", "equal", "less", "less_equal")},
    **{x: (f"LOGICAL_{x.upper()}", (BOOL,)) for x in ("and", "or", "not")},
    "sigmoid": ("LOGISTIC", _FLOAT),
    "mod": ("FLOOR_MOD", _WIDE),
    "min": ("MINIMUM", _WIDE),
    "max": ("MAXIMUM", _WIDE),
    "xor": ("BITWISE_XOR", _BITS),
    "shift_right": ("RIGHT_SHIFT", _BITS),
}
_TYPES: dict[type[Operation], Types | None] = {
    **dict.fromkeys((Reshape, Bitcast, Reinterpret, Quantize, Dequantize, Random, Iota)),
    **dict.fromkeys((Transpose, Expand, Slice, Concat, Gather, GatherND, Where), (BOOL, *_MOVED)),
    **dict.fromkeys((Reduce, Cumulate), _WIDE),
    Cast: (BOOL, *_BITS, I64, F16, F32, F64),
    Pad: _MOVED,
    TopK: _MOVED,
    ArgReduce: (I8, U8, *_NARROW),
}


def types_of(op: Operation) -> Types | None:
    """What the operator's data may be, narrowest first. None stands for anything."""
    match op:
        case Map(function):
            return FUNCTIONS[function][1] if function in FUNCTIONS else ()
        case Segments(combine):
            return _WIDE if combine == "add" else _NARROW
        case Layer():
            return _FLOAT
    return _TYPES.get(type(op), _FLOAT)

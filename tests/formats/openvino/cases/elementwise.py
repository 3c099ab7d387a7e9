import numpy as np

from tests.formats.openvino.nets import Const, bools, floats, ints
from tests.formats.openvino.oracle import case

X, UNIT, POSITIVE = floats(2, 3, 4), floats(2, 5, low=-0.9, high=0.9), floats(2, 5, low=1.1, high=4)
SPECIAL = np.array([0, 1, np.inf, -np.inf, np.nan], np.float32)
HALVES = np.array([-2.5, -1.5, -0.5, 0.4, 0.5, 1.5, 2.5], np.float32)
WHOLE, DIVISORS = np.array([7, -7, 7, -7, 6], np.int32), np.array([2, 2, -2, -2, 3], np.int32)

_ANY = ("Abs", "Ceiling", "Floor", "Negative", "Sign", "ReLU", "Exp", "Erf", "Sigmoid", "Sin", "Cos", "Atan", "Sinh")
_LATER = ("Cosh", "Tanh", "Asinh-4", "HSigmoid-5", "HSwish-4", "Mish-4", "SoftPlus-4", "SoftSign-9", "Swish-4")
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "Minimum", "Maximum", "Mod", "FloorMod", "SquaredDifference")
_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")

CASES = [
    *(case(name, X) for name in (*_ANY, *_LATER, "Gelu-2", "Identity-16")),
    *(case(name, UNIT) for name in ("Asin", "Acos", "Tan", "Atanh-4")),
    *(case(name, POSITIVE) for name in ("Sqrt", "Log", "Acosh-4")),
    *(case(name, X, floats(3, 1, low=0.5)) for name in _ARITHMETIC),
    *(case(name, WHOLE, DIVISORS) for name in ("Mod", "FloorMod")),
    *(case("Divide", WHOLE, DIVISORS, m_pythondiv=python) for python in (True, False)),
    *(case(name, ints(4, 5, high=-6), ints(5, high=-6)) for name in _COMPARISONS),
    *(case(name, bools(4, 5), bools(5)) for name in ("LogicalAnd", "LogicalOr", "LogicalXor", "Xor")),
    *(case(f"Bitwise{name}-13", ints(4, 5), ints(5)) for name in ("And", "Or", "Xor")),
    *(case(f"Bitwise{side}Shift-15", ints(4, 5), ints(5, low=0)) for side in ("Left", "Right")),
    case("BitwiseNot-13", ints(5)),
    case("LogicalNot", bools(5)),
    case("Power", POSITIVE, UNIT),
    case("Elu", X, alpha=0.7),
    *(case("Gelu-7", X, approximation_mode=mode) for mode in ("ERF", "TANH")),
    *(case("Round-5", HALVES, mode=mode) for mode in ("half_to_even", "half_away_from_zero")),
    *(case(name, SPECIAL) for name in ("IsFinite-10", "IsNaN-10", "IsInf-10")),
    case("IsInf-10", SPECIAL, detect_negative=False),
    case("Select", bools(3, 1), X, floats(4)),
    case("Clamp", X, min=-0.5, max=1),
    case("Clamp", ints(20), min=-2.5, max=3.5),
    *(case("PReLU", floats(2, 3, 4, 3), Const(floats(*shape))) for shape in [(1,), (3,), (3, 1, 1), (1, 3, 4, 3)]),
    case("PReLU", X, Const(floats(4))),
    case("Swish-4", X, 1.7),
    case("HardSigmoid", X, 0.4, 0.3),
    case("Selu", X, [1.6], [1.1]),
    *(case("Convert", X * 9, destination_type=name) for name in ("i32", "i8", "boolean", "f16")),
    case("Convert", ints(5, dtype=np.int64), destination_type="f32"),
    case("ConvertLike", X * 9, ints(1)),
    case("ConvertPromoteTypes-14", X, ints(3), outputs=2, promote_unsafe=True),
    case("FakeConvert-13", X, 3.0, 0.25, destination_type="f8e4m3"),
    case("FakeConvert-13", X, 3.0, destination_type="f8e5m2"),
]

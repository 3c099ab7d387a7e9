"""The text of a program's sizes and guards. It is parsed, and its tree is interpreted here: Python never runs it."""

import ast
import functools
import re
import warnings
from collections.abc import Callable, Mapping

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.formats.pytorch.read import numbers
from strop.formats.pytorch.read.numbers import Number
from strop.formats.pytorch.read.program import Path, Size

_DEEPEST = 200
_TERMS_PER_STEP = 8  # of the budget: most terms are plain arithmetic on a few sizes


class UnknownSymbol(ModelError):
    """The formula has a symbol that nothing has given a value."""


@functools.lru_cache(4096)
def _parsed(text: str) -> ast.expr:
    limits.FORMULA_TEXT.check(len(text), "the length of a formula")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ModelError(f"cannot read the formula {text[:100]!r}") from None


def symbol_in(size: Size) -> str | None:
    """The name of the symbol that the size is, if it is nothing more."""
    found = isinstance(size, str) and re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", size)
    return found[1] if found else None


def symbols_in(size: Size) -> set[str]:
    return set(re.findall(r"Symbol\('(\w+)'", size)) if isinstance(size, str) else set()


def _no_inputs(path: Path) -> Number:
    raise ModelError("a size cannot name an input")


class Interpreter:
    """`symbols` has the value of each Symbol, or else `unknown` does. `look_up` gives that of L['x'].size()[0]."""

    def __init__(
        self,
        b: GraphBuilder,
        symbols: Mapping[str, Number],
        look_up: Callable[[Path], Number] = _no_inputs,
        unknown: int | None = None,
    ) -> None:
        self._b, self._symbols, self._look_up, self._unknown = b, symbols, look_up, unknown
        self._known: dict[str, Number] = {}
        self._computed: dict[tuple[object, ...], Number] = {}  # guards repeat their parts many times

    def value(self, size: Size) -> Number:
        if isinstance(size, int):
            return size
        if size not in self._known:
            self._known[size] = self._value(_parsed(size), _DEEPEST)
        return self._known[size]

    def _value(self, node: ast.expr, room: int) -> Number:
        if not room:
            raise UnsupportedError("a formula is nested too deeply")
        operands: list[ast.expr]
        match node:
            case ast.Constant(int(number) | float(number)) if isinstance(number, float) or number < 2**63:
                return number
            case ast.Name("true" | "false" as truth):
                return truth == "true"
            case ast.Name("inf" | "oo" | "int_oo"):
                return float("inf")
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]):
                if (value := self._symbols.get(symbol, self._unknown)) is None:
                    raise UnknownSymbol(f"nothing gives the size {symbol[:100]} a value")
                return value
            case ast.Call(ast.Name("Float"), [ast.Constant(str(text))]) if re.fullmatch(
                r"-?\d+\.\d*(e[-+]?\d+)?", text
            ):
                return float(text)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math" | "torch"), name), operands):
                pass
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                name, operands = type(op).__name__, [left, right]
            case ast.UnaryOp(sign, operand):
                name, operands = type(sign).__name__, [operand]
            case ast.BoolOp(joint, operands):
                name = type(joint).__name__
            case ast.IfExp(test, then, otherwise):
                name, operands = "where", [test, then, otherwise]
            case _:
                return self._look_up(_path(node))
        if name not in numbers.SPELLINGS:
            raise UnsupportedError(f"a formula has the function {name[:100]}, which strop does not know")
        return self._compute(numbers.SPELLINGS[name], [self._value(x, room - 1) for x in operands])

    def _compute(self, function: str, operands: list[Number]) -> Number:
        key = (function, *operands, *map(type, operands))
        if key not in self._computed:
            self._b.budget.foresee(len(self._computed) // _TERMS_PER_STEP)
            self._computed[key] = numbers.compute(self._b, function, *operands)
        return self._computed[key]


def _path(node: ast.expr) -> Path:
    """("x", "0", "size()", "1") for L['x'][0].size()[1]."""
    steps: list[str] = []
    while True:
        match node:
            case ast.Name("L"):
                return tuple(reversed(steps))
            case ast.Subscript(node, ast.Constant(key)) | ast.Attribute(node, key):
                steps.append(str(key))
            case ast.Call(ast.Attribute(node, method), []):
                steps.append(f"{method}()")
            case _:
                raise UnsupportedError(f"a formula has a part that strop does not know: {type(node).__name__}")

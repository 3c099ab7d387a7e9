"""What the exporter assumed about sizes. The program may be wrong at any others, so a run checks all of it."""

from strop.errors import UnsupportedError
from strop.formats.pytorch.read.formulas import Interpreter
from strop.formats.pytorch.read.numbers import Number, as_tensor
from strop.formats.pytorch.read.program import Name, Path, Program
from strop.formats.pytorch.read.registry import Complex
from strop.formats.pytorch.read.translation import Translation
from strop.ir import dims
from strop.ir.dims import Expr
from strop.ir.graph import Value
from strop.ops.base import literal

_TRACED_FROM = 2  # PyTorch traces as if every size were at least this, but lets its programs run at 0 and 1
_LONGEST_QUOTE = 200
_LAYOUTS = (".stride()", ".storage_offset()")  # strop's results do not depend on how an input lies in memory


def require(translation: Translation, truth: Number, message: str) -> None:
    """Fails the load or the run unless `truth` holds."""
    b = translation.b
    if not isinstance(truth, int | Expr) or any(symbol in b._binders for symbol in dims.symbols(truth)):
        translation.conditions.append((as_tensor(b, truth) > 0, message))  # a guard would go with a size that is unused
    if isinstance(truth, int | Expr):
        with b.rules() as rules:
            rules.guard(truth - 1, False, literal(message))


def check_ranges(translation: Translation, program: Program) -> None:
    for symbol, (low, high) in program.ranges.items():
        if isinstance(size := translation.symbols.get(symbol), int | Expr):
            message = f"the model was exported for {literal(symbol)} from {low} to {high}, got {{}}"
            with translation.b.rules() as rules:
                rules.guard(size - low if low > _TRACED_FROM else 0, False, message, size)
                rules.guard(min(high, dims.MAX_SIZE) - size, False, message, size)


def check_guards(translation: Translation, program: Program) -> None:
    def value_at(path: Path) -> object:
        # PyTorch names the items of *args "args_0" and so on, and those of **kwargs by their own keys.
        for form in (path, ("_".join(path[:2]), *path[2:]), path[1:]):
            if form in program.paths:
                return translation.value(Name(program.paths[form]))
        return None

    def look_up(path: Path) -> Number:
        if path[-2:-1] == ("size()",) and isinstance(x := value_at(path[:-2]), Value | Complex):
            shape = x.shape if isinstance(x, Value) else x.real.shape
            if path[-1] in map(str, range(len(shape))):
                return shape[int(path[-1])]
        if isinstance(number := value_at(path), int | Expr):
            return number
        raise UnsupportedError(f"a guard names {'.'.join(path)[:_LONGEST_QUOTE]}, which strop cannot find")

    interpreter = Interpreter(translation.b, {}, look_up)
    for guard in sorted(dict.fromkeys(program.guards), key=len):  # what short ones promise simplifies the long ones
        if not any(layout in guard for layout in _LAYOUTS):
            quote = guard if len(guard) <= _LONGEST_QUOTE else guard[:_LONGEST_QUOTE] + "..."
            require(translation, interpreter.value(guard), f"the model was exported on the condition that {quote}")

"""The Python functions behind operators on sequences, optionals and strings.

A sequence is a list of arrays and an empty optional is None, each inside a scalar object array. Arguments may be views
of memory that is used again, so whatever goes into a box is copied.
"""

import functools
import io
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir.boxes import Prefix, boxed, unboxed
from strop.ir.types import BOOL, F64, I32, I64, OBJECT, U8, Array, DType, dtype_named, is_float, is_integer
from strop.ops.foreign import OWN_FUNCTIONS, PYTHON_FUNCTIONS


def registered(function: Callable[..., Any]) -> Callable[..., Any]:
    PYTHON_FUNCTIONS[function.__name__] = function
    OWN_FUNCTIONS.add(function)
    return function


def _items(box: Array) -> list[Array]:
    if not isinstance(items := unboxed(box), list | tuple):
        raise InputError(f"a sequence must be a list of arrays, got {type(items).__name__}")
    return list(map(np.asarray, items))


def _prefix(box: Array) -> Prefix:
    """Unlike `_items`, it takes no time for a sequence that was appended to."""
    return held if isinstance(held := box[()], Prefix) else Prefix(items := _items(box), len(items))


def place_in_sequence(position: Array, length: int, highest: int) -> int:
    if position.size != 1 or not is_integer(position.dtype):
        raise InputError(f"a position must be one integer, got {position.dtype.name}{list(position.shape)}")
    if not -length <= (index := int(position.item())) <= highest:
        raise InputError(f"position {index} is outside a sequence of {length}")
    return index


@registered
def sequence(*tensors: Array) -> Array:
    return boxed([x.copy() for x in tensors])


@registered
def sequence_length(box: Array) -> Array:
    return np.array(_prefix(box).length, I64)


@registered
def sequence_at(box: Array, position: Array) -> Array:
    held = _prefix(box)
    return held.items[place_in_sequence(position, held.length, held.length - 1) % held.length]


@registered
def sequence_insert(box: Array, x: Array, position: Array | None = None) -> Array:
    held = _prefix(box)
    place = held.length if position is None else place_in_sequence(position, held.length, held.length)
    if place == held.length:
        return boxed(held.appended(x.copy()))
    items = _items(box)
    items.insert(place, x.copy())
    return boxed(items)


@registered
def sequence_erase(box: Array, position: Array) -> Array:
    items = _items(box)
    del items[place_in_sequence(position, len(items), len(items) - 1)]
    return boxed(items)


@registered
def sequence_split(x: Array, sizes: Array, *, axis: int, keep: bool) -> Array:
    if sizes.sum() != x.shape[axis] or (sizes < 0).any():
        raise InputError(f"an axis of size {x.shape[axis]} cannot be split into {sizes.tolist()}")
    before, spans = (slice(None),) * (axis % x.ndim), itertools.pairwise([0, *np.cumsum(sizes).tolist()])
    parts = [x[*before, start:stop].copy() for start, stop in spans]
    return boxed(parts if keep else [part.squeeze(axis) for part in parts])


@registered
def sequence_concat(box: Array, *, axis: int, stack: bool) -> Array:
    items = _items(box)
    try:
        return np.stack(items, axis) if stack else np.concatenate(items, axis)
    except ValueError:
        raise InputError(f"cannot join tensors of shapes {[list(x.shape) for x in items]}") from None


@registered
def optional(content: Array | None = None) -> Array:
    return boxed(None if content is None else content.copy())


@registered
def optional_is_present(box: Array) -> Array:
    return np.array(box[()] is not None)


@registered
def optional_content(box: Array, *, sequence: bool) -> Any:
    if box[()] is None:
        raise InputError("the optional is empty")
    return box if sequence else np.asarray(box[()])


@registered
def rows_as_maps(x: Array, *, keys: list[Any]) -> Array:
    if x.shape[1] != len(keys):
        raise InputError(f"{x.shape[1]} columns do not suit {len(keys)} labels")
    return boxed([dict(zip(keys, row, strict=True)) for row in x.tolist()])


def as_text(item: object) -> str:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)


def _texts(x: Array) -> list[str]:
    items: list[str] = x.ravel().tolist()
    try:
        "".join(items)  # the quickest test that all are strings
    except TypeError:
        return list(map(as_text, items))
    return items


def _each(function: Callable[..., Any], *strings: Array, dtype: DType = OBJECT) -> Array:
    strings = np.broadcast_arrays(*strings) if len({x.shape for x in strings}) > 1 else strings
    return np.fromiter(map(function, *map(_texts, strings)), dtype, strings[0].size).reshape(strings[0].shape)


@registered
def string_equal(x: Array, y: Array) -> Array:
    return _each(operator.eq, x, y, dtype=BOOL)


@registered
def string_concat(x: Array, y: Array) -> Array:
    return _each(operator.add, x, y)


@functools.lru_cache(64)
def compiled_pattern(pattern: str, *, longest: bool = False) -> Any:
    """ONNX prescribes RE2, which differs from Python's `re` in its classes and never backtracks."""
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    try:
        return re2.compile(pattern.encode(errors="surrogateescape"), options)
    except re2.error as error:
        raise ModelError(f"cannot read the pattern {pattern!r}: {as_text(error.args[0])}") from None


@registered
def string_matches(x: Array, *, pattern: str) -> Array:
    match = compiled_pattern(pattern).fullmatch
    return _each(lambda text: match(text.encode(errors="surrogateescape")) is not None, x).astype(BOOL)


@registered
def string_ranks(x: Array) -> Array:
    """Integers that compare as the strings do."""
    texts = _texts(x)
    ranks = dict(zip(sorted(set(texts)), itertools.count()))
    return np.fromiter(map(ranks.__getitem__, texts), I64, x.size).reshape(x.shape)


@registered
def string_positions(x: Array, *, places: dict[str, int]) -> Array:
    """The place of each string, or −1."""
    return np.fromiter(map(places.get, _texts(x), itertools.repeat(-1)), I32, x.size).reshape(x.shape)


@registered
def string_split(x: Array, *, delimiter: str | None, limit: int) -> tuple[Array, Array]:
    rows = [text.split(delimiter, limit) for text in _texts(x)]
    width = max(map(len, rows), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in rows], OBJECT)
    return padded.reshape(*x.shape, width), np.array(list(map(len, rows)), I64).reshape(x.shape)


@registered
def string_normalize(x: Array, *, stop_words: list[str], match_case: bool, case: str) -> Array:
    key: Callable[[str], str] = str if match_case else str.lower
    stops = set(map(key, stop_words))
    words = [word for word in _texts(x) if key(word) not in stops] or [""]
    return np.array(words if case == "none" else list(map(getattr(str, case), words)), OBJECT)


def _spelled(number: float) -> str:
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text := f"{number:.8g}", text)


@registered
def string_cast(x: Array, *, dtype: str) -> Array:
    target = dtype_named(dtype)
    if target == OBJECT:
        numbers = x.astype(F64 if is_float(x.dtype) else I64 if x.dtype.kind in "bV" else x.dtype).ravel().tolist()
        return np.array(list(map(_spelled if is_float(x.dtype) else str, numbers)), OBJECT).reshape(x.shape)
    try:
        if is_float(target):
            return _each(float, x).astype(F64).astype(target)
        whole = _each(lambda text: int(text if text.lstrip("+-").isdecimal() else float(text)) % 2**64, x)
        return whole.astype(np.uint64).astype(target)
    except (ValueError, OverflowError) as error:
        raise InputError(str(error)) from None


@registered
def decode_image(encoded: Array, *, channels: int) -> Array:
    """[height, width, channels]; empty if the bytes are no image."""
    from PIL import Image

    try:
        formats = ["BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]
        with Image.open(io.BytesIO(encoded.tobytes()), formats=formats) as image:
            return np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return np.zeros((0, 0, channels), U8)

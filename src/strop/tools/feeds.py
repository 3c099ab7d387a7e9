"""From the inputs named on a command line to the arrays that a model takes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strop.errors import InputError
from strop.ir.spec import Spec
from strop.ir.types import OBJECT, Array, integer_range, is_float, is_integer, show_shape
from strop.tools.arrays import load_arrays
from strop.tools.preprocessing import Preprocessing
from strop.tools.sources import Source

_MADE_UP_SIZE = 256


@dataclass(frozen=True)
class Feed:
    array: Array
    source: str
    preprocessing: str = ""


def read_feeds(arguments: Sequence[str], specs: Sequence[Spec], preprocessing: Preprocessing) -> dict[str, Feed]:
    """An argument is FILE, NAME=FILE or NAME=VALUE. Files with no name fill the other inputs in order."""
    by_name, feeds = {spec.name: spec for spec in specs}, dict[str, Feed]()
    takes = f"the model takes: {', '.join(map(repr, specs)) or 'nothing'}"
    for name, text in sorted((_split(argument, specs, takes) for argument in arguments), key=lambda x: x[0] is None):
        waiting = [by_name[name]] if name is not None else [spec for spec in specs if spec.name not in feeds]
        if not waiting:
            raise InputError(f"{text}: there is no input left for it; {takes}")
        if name is not None and not _exists(text) and (value := _literal(text, by_name[name])) is not None:
            found = [(name, conformed(value, by_name[name], text))]
        else:
            found = list(from_file(Path(text), waiting, preprocessing))
        for filled, feed in found:
            if feeds.setdefault(filled, feed) is not feed:
                raise InputError(f"input {filled!r} is given twice")
    return feeds


def _exists(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:  # too long for a path
        return False


def _split(argument: str, specs: Sequence[Spec], takes: str) -> tuple[str | None, str]:
    if names := [spec.name for spec in specs if argument.startswith(f"{spec.name}=")]:
        return (name := max(names, key=len)), argument[len(name) + 1 :]
    if "=" in argument and not _exists(argument):
        raise InputError(f"there is no input {argument.partition('=')[0]!r} and no file {argument!r}; {takes}")
    return None, argument


def _literal(text: str, spec: Spec) -> Array | None:
    try:
        array = np.asarray(json.loads(text))
    except ValueError:
        return None
    return array if array.dtype.kind in ("U" if spec.dtype == OBJECT else "biuf") else None


def from_file(path: Source, specs: Sequence[Spec], preprocessing: Preprocessing) -> Iterator[tuple[str, Feed]]:
    """A picture or an array fills the first of `specs`, and a .npz file those that it names."""
    loaded = load_arrays(path)
    if loaded is None:
        array, steps = preprocessing.apply(path, specs[0])
        yield specs[0].name, Feed(array, str(path), steps)
        return
    arrays = loaded if isinstance(loaded, dict) else {specs[0].name: loaded}
    if not any(spec.name in arrays for spec in specs):
        unnamed = list(arrays) == [f"arr_{n}" for n in range(len(arrays))]
        if not 0 < len(arrays) <= len(specs) or not (unnamed or len(specs) == 1):
            held, wanted = (", ".join(map(repr, names)) for names in (arrays, [spec.name for spec in specs]))
            raise InputError(f"{path}: it holds {held or 'nothing'}, and the model takes {wanted}")
        arrays = {spec.name: array for spec, array in zip(specs, arrays.values(), strict=False)}
    yield from ((spec.name, conformed(arrays[spec.name], spec, str(path))) for spec in specs if spec.name in arrays)


def conformed(array: Array, spec: Spec, source: str) -> Feed:
    """Makes the changes that cannot alter the meaning. Whatever else is wrong, the Session will say."""
    steps = []
    if spec.shape and array.ndim == len(spec.shape) - 1 and (spec.shape[0] == 1 or isinstance(spec.shape[0], str)):
        array = array[None]
        steps.append("batch axis added")
    if array.dtype.name != spec.dtype.name and array.dtype.kind in "biuf" and spec.dtype != OBJECT:
        change = f"{array.dtype.name} to {spec.dtype.name}"
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        if spec.quantization and is_float(array.dtype):
            array = spec.quantize(array)
            steps.append(f"quantized from {change}")
        elif is_float(spec.dtype) or np.array_equal(converted, array):
            array = converted
            steps.append(change)
    return Feed(array, source, ", ".join(steps))


def completed(given: Mapping[str, Feed], specs: Sequence[Spec]) -> dict[str, Feed]:
    """A feed for every input, in order. Those that are not given are made up."""
    return {spec.name: given.get(spec.name) or made_up(spec) for spec in specs}


def made_up(spec: Spec) -> Feed:
    """An input to time a model with. Plain integers are ones, which suit indices and masks alike."""
    random = np.random.default_rng(0)
    shape = [
        size if isinstance(size, int) else _MADE_UP_SIZE if axis else 1 for axis, size in enumerate(spec.shape or ())
    ]
    if spec.dtype == OBJECT:
        raise InputError(f"input {spec.name!r} is not numeric, so it must be given")
    if is_integer(spec.dtype) and (spec.quantization or spec.dtype.itemsize == 1):
        array: Array = random.integers(*integer_range(spec.dtype), shape, endpoint=True)
    else:
        array = random.random(shape) if is_float(spec.dtype) else np.ones(shape)
    return Feed(np.asarray(array).astype(spec.dtype), "made up", f"{spec.dtype.name}{show_shape(shape)}")

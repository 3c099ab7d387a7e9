"""From the inputs named on a command line to the arrays that a model takes."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from strop.display.text import shortened
from strop.errors import InputError
from strop.inputs.arrays import holds_arrays, load_arrays
from strop.inputs.images import is_picture
from strop.inputs.preprocessing import Preprocessing
from strop.inputs.sounds import RATES, is_sound, open_sound
from strop.inputs.sources import Source, source_at
from strop.inputs.waveforms import Waveform, rate_input
from strop.ir.spec import Spec
from strop.ir.types import OBJECT, Array, integer_range, is_float, is_integer, show_shape

_MADE_UP, _MADE_UP_SIZE = "made up", 256
_SPEECH_RATES = (8000, 16000)


@dataclass(frozen=True)
class Feed:
    array: Array
    source: str
    preprocessing: str = ""
    sample_rate: int | None = None


def read_feeds(
    arguments: Sequence[str], specs: Sequence[Spec], preprocessing: Preprocessing, waveform: Waveform | None = None
) -> dict[str, Feed]:
    """An argument is FILE, NAME=FILE or NAME=VALUE. Files with no name fill the other inputs in order."""
    by_name, filled = {spec.name: spec for spec in specs}, dict[str, Feed | Source]()
    takes = f"the model takes: {', '.join(map(repr, specs)) or 'nothing'}"
    for name, text in sorted((_split(argument, specs, takes) for argument in arguments), key=lambda x: x[0] is None):
        waiting = [by_name[name]] if name is not None else [spec for spec in specs if spec.name not in filled]
        if not waiting:
            raise InputError(f"{text}: there is no input left for it; {takes}")
        found: list[tuple[str, Feed | Source]]
        if name is not None and not _exists(text):
            found = [(name, conformed(_literal(text, by_name[name]), by_name[name], text))]
        elif is_sound(file := source_at(Path(text))):
            found = [(waiting[0].name, file)]  # for last, since another input may give the rate
        else:
            found = list(from_file(file, waiting, preprocessing))
        for key, feed in found:
            if filled.setdefault(key, feed) is not feed:
                raise InputError(f"input {key!r} is given twice")
    feeds = {name: x for name, x in filled.items() if isinstance(x, Feed)}
    for name, path in filled.items():
        if not isinstance(path, Feed):
            feeds |= from_sound(path, by_name[name], rate_input(specs), feeds, waveform or Waveform())
    return feeds


def from_sound(
    path: Source, spec: Spec, rate_spec: Spec | None, feeds: Mapping[str, Feed], waveform: Waveform
) -> dict[str, Feed]:
    """The sound, and its rate if the model asks for that. The two always agree."""
    recording, rate = open_sound(path), waveform.rate
    if rate_spec and rate_spec.name in feeds:
        told = feeds[rate_spec.name].array.ravel().tolist()
        if len(told) != 1 or told[0] not in ([rate] if rate else RATES):
            raise InputError(
                f"{rate_spec.name}={told} is not {f'the sample rate, {rate}' if rate else 'a sample rate'}"
            )
        rate = int(told[0])
    elif rate_spec and not rate:
        rate = recording.rate
        if rate not in _SPEECH_RATES:  # models tend to take any number, and answer wrongly
            raise InputError(
                f"{path}: it is at {rate} Hz, which the model may not know. Give {rate_spec.name}=16000 to resample it,"
                f" or {rate_spec.name}={rate} to keep it"
            )
    array, steps = replace(waveform, rate=rate).apply(path, recording, spec)
    found = {spec.name: Feed(array, str(path), steps, rate or recording.rate)}
    if rate_spec and rate_spec.name not in feeds:
        found[rate_spec.name] = Feed(np.full([1] * len(rate_spec.shape or ()), rate, rate_spec.dtype), str(rate))
    return found


def is_input(argument: str) -> bool:
    """Whether `read_feeds` would take it, as it does not take a model."""
    if not _exists(argument):
        return "=" in argument and not argument.startswith("hf://")
    path = Path(argument)
    return path.is_fifo() or holds_arrays(path) or is_sound(path) or is_picture(path)


def _exists(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:  # too long for a path
        return False


def split_name(argument: str, names: Iterable[str]) -> tuple[str, str] | None:
    """The two sides of NAME=TEXT, either of which may hold an equals sign."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
    return None if name is None else (name, argument[len(name) + 1 :])


def _split(argument: str, specs: Sequence[Spec], takes: str) -> tuple[str | None, str]:
    if named := split_name(argument, (spec.name for spec in specs)):
        return named
    if "=" in argument and not _exists(argument):
        raise InputError(f"there is no input {argument.partition('=')[0]!r} and no file {argument!r}; {takes}")
    return None, argument


def _literal(text: str, spec: Spec) -> Array:
    with suppress(ValueError, RecursionError):
        if (array := np.asarray(json.loads(text))).dtype.kind in ("U" if spec.dtype == OBJECT else "biuf"):
            return array
    example = '"text" or ["a","b"]' if spec.dtype == OBJECT else "3 or [[1,2],[3,4]]"
    raise InputError(f"{spec.name}={shortened(text, 200)}: there is no such file, and it is no value like {example}")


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


@contextmanager
def explaining_made_up(feeds: Mapping[str, Feed], advice: str = "give some") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if all(feed.source != _MADE_UP for feed in feeds.values()):
            raise
        raise InputError(f"{error}. Made-up inputs do not suit the model: {advice}") from None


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
    return Feed(np.asarray(array).astype(spec.dtype), _MADE_UP, f"{spec.dtype.name}{show_shape(shape)}")

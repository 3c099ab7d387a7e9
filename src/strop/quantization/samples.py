"""Reads samples one at a time, from whatever holds them."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from strop.display.progress import tracked
from strop.errors import InputError
from strop.inputs.feeds import conformed
from strop.inputs.folders import files_in
from strop.inputs.preprocessing import Preprocessing
from strop.ir.spec import Spec
from strop.ir.types import OBJECT, Array, is_float, show_shape
from strop.quantization import decoders
from strop.runtime.feeds import as_array, in_order
from strop.session import Session

_ARRAYS = (".npy", ".npz")


@dataclass(frozen=True)
class Sample:
    """`name` is what errors call it."""

    name: str
    feeds: Mapping[str, Array]

    def run(self, session: Session) -> dict[str, Array]:
        try:
            return session.run(self.feeds)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None


class _Stack:
    """An array that is read once, a few rows at a time."""

    def __init__(self, source: Array | IO[bytes]) -> None:
        self._source, self._start = source, 0
        if isinstance(source, np.ndarray):
            self.shape, self._dtype = source.shape, source.dtype
            return
        npy = np.lib.format
        header = npy.read_array_header_1_0 if npy.read_magic(source) == (1, 0) else npy.read_array_header_2_0
        self.shape, in_columns, self._dtype = header(source)
        if in_columns or not self.shape or self._dtype.hasobject:
            source.seek(0)
            self._source = npy.read_array(source)

    def take(self, count: int) -> Array:
        start, self._start = self._start, self._start + count
        if isinstance(self._source, np.ndarray):
            return self._source[start : self._start] if self.shape else self._source
        data = self._source.read(count * math.prod(self.shape[1:]) * self._dtype.itemsize)
        return np.frombuffer(data, self._dtype).reshape(count, *self.shape[1:])

    def cut_for(self, spec: Spec, *, splits_batches: bool) -> tuple[int, Iterator[Array]]:
        """The number of samples, and each. They lie along an extra first axis, or in whole batches along its own."""
        wanted, rows = spec.shape or (), (self.shape or (1,))[0]
        if len(self.shape) > len(wanted):
            return rows, (self.take(1)[0, ...] for _ in range(rows))
        batch = rows if len(self.shape) < len(wanted) or not wanted else wanted[0]
        size = max(batch if isinstance(batch, int) else 1 if splits_batches and len(wanted) > 1 else rows, 1)
        if 0 < rows < size:
            raise InputError(f"it has {show_shape(self.shape)}, which is too few for {spec}")
        return rows // size, (self.take(size) for _ in range(rows // size))


class Samples:
    """Iterates once over what `strop.quantize` was given, and shows its progress."""

    def __init__(self, given: Any, specs: Sequence[Spec], preprocessing: Preprocessing) -> None:
        if isinstance(given, bytes) or not isinstance(given, Iterable | os.PathLike):
            raise InputError(f"samples are an iterable of feeds, a folder or an .npz file, got {type(given).__name__}")
        if isinstance(given, str | os.PathLike) and not os.path.exists(given):  # noqa: PTH110, it never raises
            raise InputError(f"{given}: there is no such file or folder")
        if not specs:
            raise InputError("the model has no inputs to give samples to")
        self._given, self._specs, self._preprocessing = given, specs, preprocessing
        self.count = 0

    def __iter__(self) -> Iterator[Sample]:
        given = self._given
        if isinstance(given, str | os.PathLike) and os.path.isdir(given):  # noqa: PTH112
            samples = self._items(_files_in(Path(given)))
        elif isinstance(given, str | os.PathLike):
            samples = self._file(Path(given), alone=True)
        elif isinstance(given, Mapping | np.ndarray):
            stacks = {name: _Stack(as_array(name, x)) for name, x in self._by_name(given).items()}
            samples = self._unstacked(stacks, "sample", alone=True)
        else:
            samples = self._items(given)
        for sample in samples:
            self.count += 1
            yield sample
        if not self.count:
            where = f" in {given}" * isinstance(given, str | os.PathLike)
            raise InputError(f"there are no samples{where}: calibration needs some of the model's real inputs")

    def _items(self, items: Iterable[Any]) -> Iterator[Sample]:
        for number, item in enumerate(tracked(items, "calibrating")):
            if isinstance(item, str | os.PathLike) and self._specs[0].dtype != OBJECT:
                yield from self._file(Path(item), alone=False)
            else:
                yield self._sample(f"sample {number}", item)

    def _by_name(self, item: Any) -> Mapping[str, Any]:
        """A tuple has the inputs in order. So has a list, unless it is the only input's numbers or a text's tokens."""
        if isinstance(item, Mapping):
            return item
        if decoders.takes_tokens(self._specs) and _are_tokens(item):
            return decoders.feeds_of(np.asarray(item), self._specs)
        in_turn = isinstance(item, tuple) or (
            isinstance(item, list) and (len(self._specs) > 1 or (len(item) == 1 and isinstance(item[0], np.ndarray)))
        )
        if len(inputs := item if in_turn else [item]) != len(self._specs):
            raise InputError(f"it has {len(inputs)} inputs, and the model takes: {', '.join(map(str, self._specs))}")
        return {spec.name: x for spec, x in zip(self._specs, inputs, strict=True)}

    def _sample(self, name: str, item: Any) -> Sample:
        try:
            given = in_order(self._by_name(item), [spec.name for spec in self._specs])
            return Sample(name, {spec.name: _checked(x, spec) for spec, x in zip(self._specs, given, strict=True)})
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def _file(self, path: Path, *, alone: bool) -> Iterator[Sample]:
        """A file that is `alone` holds all the samples."""
        if path.suffix.lower() not in _ARRAYS:
            yield self._sample(str(path), {self._specs[0].name: self._preprocessing.apply(path, self._specs[0])[0]})
            return
        try:
            with ExitStack() as files:
                for stacks in self._for_the_inputs(path, _stacks_in(path, files)):
                    yield from self._unstacked(stacks, f"{path}, sample", alone=alone)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}") from None

    def _for_the_inputs(self, path: Path, stacks: dict[str, _Stack]) -> list[dict[str, _Stack]]:
        """Arrays go by name. Other names will do for a single input, where labels may lie beside the samples."""
        names, rank = [spec.name for spec in self._specs], len(self._specs[0].shape or ())
        if set(names) <= set(stacks):
            return [{name: stacks[name] for name in names}]
        if len(names) == 1 and stacks:
            highest = min(max(len(stack.shape) for stack in stacks.values()), rank)
            return [{names[0]: stack} for stack in stacks.values() if len(stack.shape) >= highest]
        if list(stacks) == [f"arr_{n}" for n in range(len(names))]:
            return [dict(zip(names, stacks.values(), strict=True))]
        held, wanted = (", ".join(map(repr, keys)) for keys in (stacks, names))
        raise InputError(f"{path}: it holds {held or 'nothing'}, and the model takes {wanted}")

    def _unstacked(self, stacks: Mapping[str, _Stack], name: str, *, alone: bool) -> Iterator[Sample]:
        """An input that has just one sample, such as a sample rate, has it in all."""
        ordered = zip(self._specs, in_order(stacks, [spec.name for spec in self._specs]), strict=True)
        cut = {spec.name: stack.cut_for(spec, splits_batches=alone) for spec, stack in ordered}
        counts = {key: count for key, (count, _) in cut.items()}
        if len(set(counts.values()) - {1}) > 1:
            raise InputError(f"{name}s: the inputs have different numbers of them: {counts}")
        shared = {key: next(rows) for key, (count, rows) in cut.items() if count == 1}
        numbers = range(max(counts.values()) if all(counts.values()) else 0)
        for number in tracked(numbers, "calibrating") if alone else numbers:
            feeds = {key: shared[key] if key in shared else next(rows) for key, (_, rows) in cut.items()}
            yield self._sample(f"{name} {number}", feeds)


def _are_tokens(item: Any) -> bool:
    numbers = item.tolist() if isinstance(item, np.ndarray) else item
    return isinstance(numbers, list) and bool(numbers) and all(isinstance(x, int | np.integer) for x in numbers)


def _checked(given: Any, spec: Spec) -> Array:
    """Minus infinity may be a mask."""
    array = conformed(as_array(spec.name, given), spec, "").array
    if is_float(array.dtype) and not (array < math.inf).all():
        raise InputError(f"input {spec.name!r} holds NaN or infinity")
    return array


def _stacks_in(path: Path, files: ExitStack) -> dict[str, _Stack]:
    if path.suffix.lower() == ".npy":
        return {"arr_0": _Stack(files.enter_context(path.open("rb")))}
    archive = files.enter_context(zipfile.ZipFile(path))
    return {name.removesuffix(".npy"): _Stack(files.enter_context(archive.open(name))) for name in archive.namelist()}


def _files_in(folder: Path) -> list[Path]:
    """Pictures and arrays at any depth. Labels, hidden files and the like are passed over."""
    suffixes = {*_ARRAYS, *(suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN)}
    return [path for path in files_in(folder) if path.suffix.lower() in suffixes]

"""From an item to the arrays that the model takes, by the rules of `strop run`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from strop.batch.chunks import Cell, Item
from strop.errors import InputError
from strop.inputs.feeds import Feed, conformed, from_file, from_sound
from strop.inputs.preprocessing import Preprocessing
from strop.inputs.sounds import is_sound
from strop.inputs.sources import InMemory
from strop.inputs.waveforms import Waveform, rate_input
from strop.ir.spec import Spec
from strop.ir.types import Array

_NAME = "the file"


class Decoder:
    """`constants` are the inputs that are the same for every item."""

    def __init__(
        self, specs: Sequence[Spec], constants: Mapping[str, Feed], preprocessing: Preprocessing, waveform: Waveform
    ) -> None:
        self._specs = {spec.name: _for_one_picture(spec) for spec in specs if spec.name not in constants}
        self._constants, self._preprocessing, self._waveform = dict(constants), preprocessing, waveform
        self._rate = rate_input(specs)
        if not self._specs:
            raise InputError("the model has no input left for the items")

    @property
    def names(self) -> list[str]:
        return list(self._specs)

    def arrays(self, item: Item) -> dict[str, Array]:
        return {name: feed.array for name, feed in self.feeds(item).items()}

    def feeds(self, item: Item) -> dict[str, Feed]:
        feeds = dict(self._constants)
        if isinstance(item, bytes):
            feeds |= self._file(item, list(self._specs.values()), feeds)
            if missing := [name for name in self._specs if name not in feeds]:
                raise InputError(f"it has nothing for the input {missing[0]!r}, which a .npz file or --set can give")
            return feeds
        for name in sorted(item, key=lambda name: isinstance(item[name], bytes)):  # a sound after its rate
            feeds |= self._cell(item[name], self._specs[name], feeds)
        return feeds

    def _file(self, content: bytes, specs: list[Spec], others: Mapping[str, Feed]) -> dict[str, Feed]:
        try:
            if is_sound(file := InMemory(_NAME, content)):
                return from_sound(file, specs[0], self._rate, others, self._waveform)
            return dict(from_file(file, specs, self._preprocessing))
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{_NAME}: ")) from None
        except Exception as error:  # Pillow lets many kinds through for a damaged file, and one must not end the job
            raise InputError(f"cannot read it: {type(error).__name__}: {error}") from None

    def _cell(self, cell: Cell, spec: Spec, others: Mapping[str, Feed]) -> dict[str, Feed]:
        if isinstance(cell, InputError):
            raise cell
        if isinstance(cell, bytes):
            return self._file(cell, [spec], others)
        return {spec.name: conformed(_unflattened(cell, spec), spec, "")}


def _for_one_picture(spec: Spec) -> Spec:
    """`run` would fill a fixed batch with copies."""
    if spec.shape and len(spec.shape) == 4 and isinstance(spec.shape[0], int):
        return replace(spec, shape=(1, *spec.shape[1:]))
    return spec


def _unflattened(cell: Array, spec: Spec) -> Array:
    """Tables often hold a tensor as one flat list, and a lone feature as a number."""
    shape = spec.shape or ()
    if cell.ndim <= 1 and cell.ndim < len(shape):
        for sizes in (shape[1:], shape):
            if all(isinstance(size, int) for size in sizes) and math.prod(map(int, sizes)) == cell.size:
                return cell.reshape(tuple(map(int, sizes)))
    return cell

"""Model files in, graphs out; `saving` goes the other way.

Each format has a package `read`, with one function `read(file, builder, signature)`, and a package `write` if it is
written. What several formats need is in `common`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import InputError, ModelError, StropError
from strop.files import nnpackage
from strop.files.model_file import FileLike, ModelFile, is_exported_program
from strop.formats.common.retrace import FileBuilder
from strop.formats.identify import HEAD, identify, matches
from strop.ir.case import Case
from strop.ir.dims import MAX_SIZE
from strop.ir.graph import Graph

Shapes = Mapping[str, Sequence[int | str | None]]

_UNLIMITED = 1 << 50  # bytes, for a model that is in memory already


def load(model: FileLike, *, shapes: Shapes | None = None) -> Graph:
    """Reads a model in any form that a Session takes. `shapes` fixes or changes input shapes."""
    if is_exported_program(model):
        return _read_exported_program(model, shapes)
    return read(ModelFile.open(model), shapes=shapes, tracks_weights=True)


def _read_exported_program(model: object, shapes: Shapes | None) -> Graph:
    from strop.formats.pytorch.read import live, read_program

    program, shapes = live.program_of(model), {name: _checked(name, shape) for name, shape in (shapes or {}).items()}
    with np.errstate(all="ignore"):
        reader = partial(read_program, program)
        return FileBuilder.from_reader(reader, shapes, None, lambda: _UNLIMITED, tracks_weights=True)


def read(
    file: ModelFile,
    *,
    shapes: Shapes | None = None,
    case: Case | None = None,
    signature: str | None = None,
    tracks_weights: bool = False,
) -> Graph:
    """Errors name the file. Only a graph that `tracks_weights` can be trained."""
    shapes = {name: _checked(name, shape) for name, shape in (shapes or {}).items()}
    with reading(file) as reader:
        return FileBuilder.from_reader(
            lambda builder: reader(builder, signature), shapes, case, lambda: file.size, tracks_weights=tracks_weights
        )


@contextmanager
def reading(file: ModelFile) -> Iterator[Callable[[GraphBuilder, str | None], None]]:
    """Gives the function that reads a signature of the file into a builder. Errors inside name the file."""
    try:
        if matches(rb"PK\x03\x04", file.head(HEAD)) and (packed := nnpackage.in_zip(file.data)) is not None:
            file = ModelFile(file.name, memoryview(packed))
        reader = import_module(f"strop.formats.{identify(file.head(HEAD))}.read")
        with np.errstate(all="ignore"):  # a file's numbers overflow as they would in a run
            yield partial(reader.read, file)
    except MemoryError as error:
        raise ModelError(f"{file.name}: there is not enough memory to read it") from error
    except RecursionError as error:  # once a limit has been raised
        raise ModelError(f"{file.name}: it is nested too deeply for Python's stack") from error
    except StropError as error:
        error.args = (f"{file.name}: {error}",)
        raise


def _checked(name: str, shape: Sequence[int | str | None]) -> Sequence[int | str | None]:
    if isinstance(shape, Iterable) and not isinstance(shape, str):
        sizes = [int(size) if isinstance(size, np.integer) else size for size in shape]
        if all(isinstance(size, str | None) or (isinstance(size, int) and -1 <= size <= MAX_SIZE) for size in sizes):
            return sizes
    raise InputError(f"the shape of {name!r} must list sizes up to {MAX_SIZE:,}, names or None, got {shape!r}")

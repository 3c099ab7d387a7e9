"""Opens a language model: a GGUF file, a Hugging Face folder or an exported decoder, here or on the hub."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from numbers import Integral
from pathlib import Path

import numpy as np

from strop.errors import InputError, ModelError, StropError
from strop.files.containment import real
from strop.files.gguf import MAGIC
from strop.files.locations import NoSuchFile, folder_from_hub, locate, name_on_hub, names_on_hub
from strop.files.model_file import LFS_ADVICE, LFS_POINTER, ModelFile
from strop.language.architecture import Weights
from strop.language.reading.export import GENAI, SUFFIXES, Export, usual_file
from strop.language.reading.folder import CONFIG, INDEX, SMALL_FILES, WEIGHTS, Folder
from strop.language.reading.gguf import Gguf
from strop.language.tokenizer import Tokenizer

_FOLDER_FILES = (CONFIG, WEIGHTS, INDEX, GENAI)  # each stands for its folder


class Checkpoint:
    """Opening reads only the settings. All else is read when it is asked for, and errors name the model."""

    def __init__(self, source: Folder | Gguf | Export) -> None:
        self._source, self.file, self.architecture = source, source.file, source.architecture
        self.metadata = source.metadata()
        self.export = source if isinstance(source, Export) else None

    def weights(self) -> Weights:
        """Views of the bytes of `file` and its side files."""
        assert not isinstance(self._source, Export)
        with _named(self.file.name):
            return self._source.weights()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with _named(self.file.name):
            return Tokenizer(self._source.vocabulary(), self.architecture.vocabulary)

    @cached_property
    def chat_template(self) -> str | None:
        with _named(self.file.name):
            return self._source.chat_template()

    @cached_property
    def sampling(self) -> dict[str, float]:
        """Those that the model gives of temperature, top_k, top_p, min_p and repetition_penalty."""
        with _named(self.file.name):
            values = self._source.sampling()
        if "top_k" in values:
            values["top_k"] = max(int(values["top_k"]), 0)  # -1 also stands for no limit
        return values


def is_language_model(model: str | os.PathLike[str]) -> bool:
    """By its address or its first bytes. Nothing is downloaded. An export's own file counts as a plain model."""
    try:
        if _is_on_hub(model):
            name = name_on_hub(str(model))
            return name.suffix.lower() == ".gguf" or name.name in ("", *_FOLDER_FILES) or str(model).endswith("/")
        path = Path(model)
        if path.is_file() and path.name not in _FOLDER_FILES:
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
        folder = path.parent if path.is_file() else path
        if (folder / GENAI).is_file() or ((folder / "generation_config.json").is_file() and usual_file(folder)):
            return True
        return (folder / CONFIG).is_file() and ((folder / WEIGHTS).exists() or (folder / INDEX).exists())
    except (OSError, ValueError, StropError):
        return False


def open_checkpoint(model: str | os.PathLike[str], context: int | None = None) -> Checkpoint:
    """`context` is the most tokens of one sequence, if that is not to be the model's own."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a language model must be a path or an hf:// address, got {type(model).__name__}")
    if context is not None:
        if isinstance(context, bool) or not isinstance(context, Integral) or context < 1:
            raise InputError(f"the context must be a positive number of tokens, got {context!r}")
        context = int(context)
    if _is_on_hub(model):
        if name_on_hub(str(model)).suffix.lower() in SUFFIXES:
            return _export_from_hub(str(model), context)
        if name_on_hub(str(model)).suffix.lower() != ".gguf":
            return _from_hub(str(model), context)
    elif os.path.isdir(model) or (Path(model).name in _FOLDER_FILES and os.path.isfile(model)):  # noqa: PTH112, PTH113
        return _from_folder(Path(model), context)
    elif Path(model).suffix.lower() in SUFFIXES and os.path.isfile(model):  # noqa: PTH113
        with _named(Path(model).name):
            return Checkpoint(Export(real(Path(model).parent), Path(model), context))
    file = ModelFile.open(model)
    with _named(file.name):
        if re.match(LFS_POINTER, file.head(512)):
            raise ModelError(f"it is {LFS_ADVICE}")
        if file.head(len(MAGIC)) != MAGIC:
            raise ModelError(f"it is neither a GGUF file nor a folder with a {CONFIG} and safetensors, nor an export")
        return Checkpoint(Gguf(file, context))


def _is_on_hub(model: str | os.PathLike[str]) -> bool:
    return isinstance(model, str) and model.startswith("hf://")


def _from_folder(path: Path, context: int | None) -> Checkpoint:
    folder = path if path.is_dir() else path.parent
    name = real(folder).name
    with _named(name):
        if os.path.lexists(folder / GENAI):
            return Checkpoint(Export(folder, None, context))
        if not any(os.path.lexists(folder / x) for x in (WEIGHTS, INDEX)) and (file := usual_file(folder)):
            return Checkpoint(Export(real(folder), file, context))
        return _open_folder(folder / CONFIG, name, context, lambda: [file.name for file in folder.glob("*")])


def _from_hub(address: str, context: int | None) -> Checkpoint:
    name = name_on_hub(address).name
    folder = address.removesuffix(name) if name in _FOLDER_FILES else address
    with _named(address):
        config = folder_from_hub(folder.rstrip("/"), CONFIG, [GENAI, *SMALL_FILES])
        if os.path.lexists(config.with_name(GENAI)):
            return Checkpoint(Export(folder_from_hub(folder.rstrip("/"), GENAI, [GENAI]).parent, None, context))
        return _open_folder(config, address, context, lambda: names_on_hub(address))


def _export_from_hub(address: str, context: int | None) -> Checkpoint:
    folder, _, _ = address.rpartition("/")
    with _named(address):
        file = locate(address)
        assert isinstance(file, Path)
        for place in [folder, folder.rpartition("/")[0]][: len(name_on_hub(address).parts)]:
            folder_from_hub(place, CONFIG, [GENAI, *SMALL_FILES])
        return Checkpoint(Export(file.parent, file, context))


def _open_folder(config: Path, name: str, context: int | None, listing: Callable[[], list[str]]) -> Checkpoint:
    lack = f"it has no {CONFIG}"
    if os.path.lexists(config):
        try:
            return Checkpoint(Folder(config, name, context))
        except NoSuchFile:
            lack = f"it has no {WEIGHTS} or {INDEX}, and strop does not read PyTorch's .bin files"
    others = r"mmproj|(?<!00001)-of-\d{5}"  # a vision tower, or a later part
    files = sorted(file for file in listing() if file.lower().endswith(".gguf") and not re.search(others, file))
    raise ModelError(lack + (f". Name one of its GGUF files: {', '.join(files[:30])}" if files else ""))


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # a file's numbers may be any
            yield
    except MemoryError as error:
        raise ModelError(f"{name}: there is not enough memory to read it") from error
    except StropError as error:
        error.args = (f"{name}: {error}",)
        raise

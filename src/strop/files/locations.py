"""Where a model is: a path, bytes, or a file on the Hugging Face hub."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from strop.errors import InputError, ModelError
from strop.files.containment import real

_USUAL_SUFFIXES = (".onnx", ".ort", ".tflite", ".circle", ".pt2", ".xml", ".tmfile", ".prototxt", ".gguf")
_HUB_FORM = "a hub address has the form hf://owner/repo/file"

# Where this process found each file that it took from the hub: kind of repository, repository, commit and name.
_ORIGINS: dict[Path, tuple[str, str, str, PurePosixPath]] = {}


class NoSuchFile(ModelError):
    """Private: a folder or a repository lacks a file, and its reader can say what else would do."""


def not_a_model(given: object) -> InputError:
    forms = "a path, bytes, an open file, an onnx.ModelProto, an ExportedProgram, a strop.Graph or an hf:// address"
    return InputError(f"a model must be {forms}, got {type(given).__name__}")


def locate(model: str | os.PathLike[str] | bytes) -> Path | bytes:
    """The model's bytes, or the path of a file that exists."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise not_a_model(model)
    if isinstance(model, str) and model.startswith("hf://"):
        return _from_hub(model)
    if isinstance(model, str) and model.startswith(("http://", "https://")):
        raise ModelError(f"{model}: download the file first, or name it on the Hugging Face hub: {_HUB_FORM}")
    path = Path(model)
    try:
        if path.is_file():
            return path
        if not path.is_dir():
            raise ModelError(f"{path}: {'it is not a regular file' if path.exists() else 'there is no such file'}")
        from strop.files import nnpackage

        if (path / nnpackage.MANIFEST).is_file():
            return nnpackage.in_folder(path)
        if (path / "config.json").is_file() and any(path.glob("model*.safetensors")) and not any(path.glob("*.onnx")):
            raise ModelError(f"{path}: it has weights and no graph. Open a language model with strop.LanguageModel")
        inside = sorted(file.name for file in path.iterdir() if file.suffix.lower() in _USUAL_SUFFIXES)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    raise ModelError(f"{path}: it is a folder; name a model file" + (f", such as {path / inside[0]}" if inside else ""))


def beside(model: Path, relative: str | PurePosixPath) -> Path:
    """The path of a file that a model names. That of a model from the hub is downloaded, from the same commit."""
    path = model.parent / relative
    if model in _ORIGINS and not os.path.lexists(path):
        kind, repository, commit, name = _ORIGINS[model]
        _download(kind, repository, commit, name.parent / relative)
    return path


def name_on_hub(address: str) -> PurePosixPath:
    """The path within its repository that an address leads to. It is empty for the repository itself."""
    return _parse(address)[3]


def folder_from_hub(address: str, anchor: str, names: Iterable[str]) -> Path:
    """Downloads those of the files that a repository or its folder has, and returns the path that `anchor` has there.

    Other files can then be found `beside` that.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        """The client would draw three bars at every start, even with nothing to download."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    kind, repository, revision, inside = _parse(address)
    wanted = [glob.escape(str(inside / name)) for name in (anchor, *names)]
    with _explained(repository, revision, inside / anchor):
        snapshot = Path(
            snapshot_download(repository, revision=revision, repo_type=kind, allow_patterns=wanted, tqdm_class=Silent)
        )
    _ORIGINS[real(snapshot / inside) / anchor] = (kind, repository, snapshot.name, inside / anchor)
    return real(snapshot / inside) / anchor


def names_on_hub(address: str) -> list[str]:
    """All the files of the address's repository."""
    from huggingface_hub import list_repo_files

    kind, repository, revision, name = _parse(address)
    with _explained(repository, revision, name):
        return list_repo_files(repository, revision=revision, repo_type=kind)


def sibling(model: Path, name: str) -> Path:
    """As `beside`, for a file that is opened as a model and names others in its turn."""
    if model in _ORIGINS:
        kind, repository, commit, own_name = _ORIGINS[model]
        _ORIGINS[model.with_name(name)] = (kind, repository, commit, own_name.with_name(name))
    return beside(model, name)


def _parse(address: str) -> tuple[str, str, str | None, PurePosixPath]:
    from huggingface_hub import errors, parse_hf_uri

    try:
        uri = parse_hf_uri(address)
    except errors.HfUriError as error:
        raise ModelError(f"{error} In short, {_HUB_FORM}") from None
    if uri.is_bucket:
        raise ModelError(f"{address}: a bucket has no revisions to cache by: download the file first")
    return uri.type, uri.id, uri.revision, PurePosixPath(uri.path_in_repo)


def _from_hub(address: str) -> Path:
    kind, repository, revision, name = _parse(address)
    if not name.name:
        raise ModelError(f"{address}: {_HUB_FORM}. A language model's repository is for strop.LanguageModel")
    try:
        path = _download(kind, repository, revision, name)
    except ModelError as error:
        raise ModelError(f"{address}: {error}") from None
    commit = path.parents[len(name.parts) - 1].name  # in snapshots/<commit>/<name>
    _ORIGINS[real(path.parent) / path.name] = (kind, repository, commit, name)
    return path


def _download(kind: str, repository: str, revision: str | None, name: PurePosixPath) -> Path:
    """The hub's client keeps a cache of its own, and shows a progress bar on a terminal."""
    from huggingface_hub import hf_hub_download

    with _explained(repository, revision, name):
        return Path(hf_hub_download(repository, str(name), revision=revision, repo_type=kind))


@contextmanager
def _explained(repository: str, revision: str | None, name: PurePosixPath) -> Iterator[None]:
    from huggingface_hub import errors

    causes = {
        errors.GatedRepoError: f"{repository} is gated: accept its terms on the hub, and set HF_TOKEN",
        errors.RepositoryNotFoundError: f"the hub has no repository {repository}; if it is private, set HF_TOKEN",
        errors.RevisionNotFoundError: f"{repository} has no revision {revision!r}",
        errors.LocalEntryNotFoundError: f"{str(name)!r} is not in the hub's local cache, and cannot be fetched now",
    }
    try:
        yield
    except errors.RemoteEntryNotFoundError as error:
        raise NoSuchFile(f"{repository} has no file {str(name)!r}") from error
    except Exception as error:  # the client lets those of its HTTP library through, and has changed that library
        cause = next((text for known, text in causes.items() if isinstance(error, known)), None)
        raise ModelError(cause or f"the download failed: {' '.join(str(error).split())}") from error

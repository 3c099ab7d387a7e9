"""Fills a cache ahead of time, for CPUs other than this one."""

from collections.abc import Iterable

from strop.backends.cpu.targets import Target
from strop.builder.cases import NeedsInputs
from strop.errors import InputError, UnsupportedError
from strop.files.model_file import ModelFile
from strop.runtime.cache import Cache
from strop.runtime.cache.folder import Folder
from strop.runtime.weights import WeightStore
from strop.session import compiling
from strop.session.opening import failures_explained
from strop.session.options import Options


def warm(model: ModelFile, options: Options, targets: Iterable[Target], folder: Folder) -> None:
    """Unlike a Session, it raises if nothing can be stored: an image should not be built with a cold cache."""
    with failures_explained():
        cache = Cache(folder, model, options.key, None)
        try:
            graph = options.graph(model)
        except NeedsInputs as error:
            raise UnsupportedError(f"{error}. It is compiled for each case, so it cannot be warmed") from None
        for target in targets:
            program = compiling.for_target(graph, target, target.name, WeightStore(cache.segments()))
            if program.calls_user:
                raise UnsupportedError(f"{model.name}: a model with an operator from register_op is never cached")
            try:
                cache.warm(program)
            except OSError as error:
                raise InputError(f"cannot write to {folder.path}: {error.strerror}") from None

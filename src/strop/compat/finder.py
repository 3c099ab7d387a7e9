"""Answers imports of the other engines, and questions about whether they are installed.

`startup/sitecustomize.py` runs this file in every Python that a program starts, which may be an older one without
strop. So it needs only the standard library, and strop is imported when one of the engines is.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False  # importing `typing` would slow the start of each process
if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

# The releases whose interfaces these are.
VERSIONS = {"onnxruntime": "1.32.0", "ai_edge_litert": "2.4.1", "tflite_runtime": "2.14.0"}
# None is a package that only holds others.
_STAND_INS = {
    "onnxruntime": "onnxruntime",
    "onnxruntime.capi": "onnxruntime.capi",
    "onnxruntime.capi._pybind_state": "onnxruntime.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi.onnxruntime_pybind11_state": "onnxruntime.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi.onnxruntime_inference_collection": "onnxruntime",
    "ai_edge_litert": None,
    "ai_edge_litert.interpreter": "litert",
    "tflite_runtime": None,
    "tflite_runtime.interpreter": "litert",
}
# Python tools that run no model themselves. They come from the real package, if that is installed.
ONNXRUNTIME_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")
MARKER_VARIABLE = "STROP_EXEC_MARKER"  # names the file that watcher.py looks at


def install() -> None:
    """Makes `onnxruntime`, `ai_edge_litert.interpreter` and `tflite_runtime.interpreter` import strop's own."""
    if any(hasattr(finder, "stands_in") for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    imported = [name for name in _STAND_INS if sys.modules.pop(name, None)]
    if engines := [name for name in imported if _STAND_INS[name] in ("onnxruntime", "litert")]:
        message = f"{engines[0]} was imported before strop.compat.install(): code that imported it goes on using it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _mark_use() -> None:
    with contextlib.suppress(KeyError, OSError), open(os.environ[MARKER_VARIABLE], "r+b") as marker:  # noqa: PTH123
        marker.write(b"used")


def _real_folders(package: str) -> list[str]:
    spec = PathFinder.find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else []


class _Finder:
    stands_in = True  # `isinstance` would miss the class of another run of this file

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if name == "strop.session":  # which each stand-in imports, and so does a program that calls strop itself
            _mark_use()
        if package == "onnxruntime" and rest in ONNXRUNTIME_TOOLS:
            return PathFinder.find_spec(name, _real_folders(package))
        if name not in _STAND_INS:
            return None
        spec = ModuleSpec(name, self, origin=__file__)  # type: ignore[arg-type]
        if not rest:
            spec.submodule_search_locations = _real_folders(package)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if _STAND_INS[name] is None:
            vars(module).update(__version__=VERSIONS[name], __file__=__file__)
            return
        try:
            sys.modules[name] = import_module(f"strop.compat.{_STAND_INS[name]}")
        except ModuleNotFoundError as error:
            if error.name != "strop":
                raise
            raise ImportError(f"strop stands in for {name}, but is not installed for {sys.executable}") from None

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        """For `importlib.metadata`: the engines that are not really installed."""
        from importlib.metadata import DistributionFinder, MetadataPathFinder

        if context.path != sys.path:  # a question about some folder, as pip asks
            return
        wanted = context.name and context.name.lower().replace("-", "_")
        for package in VERSIONS:
            real = DistributionFinder.Context(name=package)
            if wanted in (None, package) and not any(True for _ in MetadataPathFinder.find_distributions(real)):
                yield _distribution(package)


def _distribution(package: str) -> Distribution:
    from importlib.metadata import Distribution
    from pathlib import Path

    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {package.replace('_', '-')}\nVersion: {VERSIONS[package]}\n",
        "top_level.txt": package,
    }

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: object) -> Path:
            return Path(__file__).parent / str(path)

    return StandIn()

"""The Python interfaces of ONNX Runtime and LiteRT, on strop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from strop.compat.finder import install

if TYPE_CHECKING:
    from strop.compat import litert, onnxruntime

__all__ = ["install", "litert", "onnxruntime"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")

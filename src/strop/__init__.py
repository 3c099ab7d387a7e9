"""strop compiles neural networks to machine code for the CPU at hand, and runs them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from strop.errors import InputError, ModelError, StropError, UnsupportedError

if TYPE_CHECKING:
    from strop.aot import export
    from strop.builder.public import GraphBuilder
    from strop.formats import load
    from strop.formats.common.custom import register_op
    from strop.formats.saving import save
    from strop.ir.graph import Graph
    from strop.language.model import LanguageModel
    from strop.quantization import quantize
    from strop.session import Session
    from strop.training import Trainer

__version__ = "0.2.0"
__all__ = [
    "Graph",
    "GraphBuilder",
    "InputError",
    "LanguageModel",
    "ModelError",
    "Session",
    "StropError",
    "Trainer",
    "UnsupportedError",
    "export",
    "load",
    "quantize",
    "register_op",
    "save",
]

# Imported on first use, so that a cached model starts without a reader or the compiler.
_HOMES = {
    "Graph": "ir.graph",
    "GraphBuilder": "builder.public",
    "LanguageModel": "language.model",
    "Session": "session",
    "Trainer": "training",
    "export": "aot",
    "load": "formats",
    "quantize": "quantization",
    "register_op": "formats.common.custom",
    "save": "formats.saving",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "onnx_backend"):
        return import_module(f"strop.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'strop' has no attribute {name!r}")
    return getattr(import_module(f"strop.{_HOMES[name]}"), name)

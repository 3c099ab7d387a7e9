"""WebGPU's C interface, from the `wgpu` package. A dispatch costs the host a third of what its Python objects would."""

import functools
import os
from collections.abc import Callable
from typing import Any

from strop.errors import StropError, UnsupportedError

try:
    from wgpu.backends.wgpu_native import ffi, lib
except ImportError as error:
    raise UnsupportedError(f"a GPU needs strop's `gpu` extra, as in `pip install '.[gpu]'`: {error}") from None

__all__ = ["check_process", "ffi", "instance", "lib", "owned", "text_of", "view_of"]

_VULKAN_METAL_DX12 = 0b1101  # the header gives these as formulas, which cffi cannot read


def text_of(view: Any) -> str:
    return str(ffi.string(view.data, view.length).decode(errors="replace")) if view.data else ""


def view_of(text: str) -> dict[str, Any]:
    """A WGPUStringView, which lasts as long as this dict."""
    data = text.encode()
    return {"data": ffi.new("char[]", data), "length": len(data)}


@functools.cache
def _opened() -> tuple[Any, int]:
    """OpenGL is left out: its drivers are the least reliable, and each of its adapters is there under Vulkan too."""
    settings = {"chain": {"sType": lib.WGPUSType_InstanceExtras}, "backends": _VULKAN_METAL_DX12}
    extras = ffi.new("WGPUInstanceExtras*", settings)
    descriptor = ffi.new("WGPUInstanceDescriptor*", {"nextInChain": ffi.cast("WGPUChainedStruct*", extras)})
    return lib.wgpuCreateInstance(descriptor), os.getpid()


def check_process() -> None:
    if _opened()[1] != os.getpid():
        raise StropError("a GPU cannot be used in a fork of a process that has used one: start workers with 'spawn'")


def instance() -> Any:
    check_process()
    return _opened()[0]


def owned(handle: Any, release: Callable[[Any], None]) -> Any:
    """The handle, which is released with its last reference. A forked child must leave the driver alone."""
    process, current = os.getpid(), os.getpid
    return ffi.gc(handle, lambda x: release(x) if current() == process else None)

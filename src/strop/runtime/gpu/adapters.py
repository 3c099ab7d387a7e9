"""The GPUs that there are, and which one a name such as "gpu:1" means."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from strop.errors import InputError, UnsupportedError
from strop.runtime.gpu.limits import Limits
from strop.runtime.gpu.native import ffi, instance, lib, text_of

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "other", "CPU": "software"}  # best first


@dataclass(frozen=True)
class Adapter:
    name: str
    kind: str
    interface: str
    driver: str
    limits: Limits
    handle: Any = field(repr=False)


def limits_of(handle: Any) -> Any:
    lib.wgpuAdapterGetLimits(handle, limits := ffi.new("WGPULimits*"))
    return limits


def _described(handle: Any) -> Adapter:
    lib.wgpuAdapterGetInfo(handle, info := ffi.new("WGPUAdapterInfo*"))
    kind, interface = (
        ffi.string(ffi.cast(enum, value)).partition("_")[2]
        for enum, value in (("WGPUAdapterType", info.adapterType), ("WGPUBackendType", info.backendType))
    )
    own = limits_of(handle)
    largest = min(own.maxStorageBufferBindingSize, own.maxBufferSize, Limits.MOST_BYTES)
    limits = Limits(largest - largest % 16, own.maxStorageBuffersPerShaderStage)
    return Adapter(text_of(info.device), _KINDS[kind], interface, text_of(info.description), limits, handle)


@functools.cache
def adapters() -> tuple[Adapter, ...]:
    """The best first. Of one GPU's two interfaces on Windows, Vulkan compiles shaders faster."""
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance(), ffi.NULL, ffi.NULL))
    lib.wgpuInstanceEnumerateAdapters(instance(), ffi.NULL, handles)
    kinds = list(_KINDS.values())
    return tuple(sorted(map(_described, handles), key=lambda x: (kinds.index(x.kind), x.interface != "Vulkan")))


def adapter_named(device: str) -> Adapter:
    """Plain "gpu" is the best hardware adapter. "gpu:TEXT" is any adapter, by its number or by a part of its name."""
    found, text = adapters(), device.partition(":")[2]
    listed = "; ".join(f"gpu:{number} is {x.name} ({x.kind})" for number, x in enumerate(found))
    if not found:
        raise UnsupportedError("there is no GPU with a driver for Vulkan, Metal or DirectX 12")
    if not text:
        if found[0].kind == "software":
            raise UnsupportedError(f"there is no hardware GPU. A software adapter must be asked for by name: {listed}")
        return found[0]
    by_number = [x for number, x in enumerate(found) if text == str(number)]
    by_name = [x for x in found if text.lower() in x.name.lower() and len(text) > 1]  # "gpu:4" is no RTX 4090
    if by_number or by_name:
        return (by_number or by_name)[0]
    raise InputError(f"there is no adapter {device!r}: {listed}")

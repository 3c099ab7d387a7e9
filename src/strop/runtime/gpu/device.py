"""An open GPU: its buffers and pipelines, and its queue. Any thread may use it."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import StropError
from strop.ir.types import U8, Array
from strop.runtime.cancel import Cancel
from strop.runtime.gpu.adapters import Adapter, adapter_named, limits_of
from strop.runtime.gpu.native import check_process, ffi, lib, owned, text_of, view_of
from strop.runtime.gpu.program import ShaderText
from strop.runtime.threads import native_lock

_TRANSFERS = lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
_USAGES = {
    "storage": lib.WGPUBufferUsage_Storage | _TRANSFERS,
    "sizes": lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst,
    "download": lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst,
    "times": lib.WGPUBufferUsage_QueryResolve | lib.WGPUBufferUsage_CopySrc,
}
# The instructions of one submission, so that a slow GPU of each kind is through with it in well under a second.
_MOST_WORK = {"discrete": 1 << 36, "integrated": 1 << 33, "other": 1 << 33, "software": 1 << 31}
_MOST_STAGED = 1 << 26  # bytes on their way to the device
_POLL = 0.0002  # seconds

_errors = threading.local()  # a call reports its error on its own thread, before it returns


@ffi.callback("WGPUUncapturedErrorCallback")  # type: ignore[untyped-decorator]
def _on_error(device: Any, kind: int, message: Any, own: Any, _: Any) -> None:
    text = " ".join(text_of(message).split())
    if "device is lost" in text:  # the library does not always use the callback for that
        ffi.from_handle(own).loss = text
    elif kind == lib.WGPUErrorType_OutOfMemory:
        vars(_errors).setdefault("first", "the GPU's memory is full")
    else:
        vars(_errors).setdefault("first", f"the GPU's driver reports an error: {text}")


@ffi.callback("WGPUDeviceLostCallback")  # type: ignore[untyped-decorator]
def _on_loss(device: Any, reason: int, message: Any, own: Any, _: Any) -> None:
    ffi.from_handle(own).loss = " ".join(text_of(message).split())


@ffi.callback("WGPURequestDeviceCallback")  # type: ignore[untyped-decorator]
def _on_opening(status: int, device: Any, message: Any, own: Any, _: Any) -> None:
    ffi.from_handle(own).extend([device, text_of(message)])


@ffi.callback("WGPUBufferMapCallback")  # type: ignore[untyped-decorator]
def _on_mapping(status: int, message: Any, outcome: Any, _: Any) -> None:
    ffi.cast("int*", outcome)[0] = status


@dataclass(eq=False)
class Buffer:
    handle: Any
    size: int


@dataclass(eq=False)
class Pipeline:
    handle: Any
    layout: Any


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.most_work, self.loss = adapter, _MOST_WORK[adapter.kind], ""
        self.has_timestamps = bool(lib.wgpuAdapterHasFeature(adapter.handle, lib.WGPUFeatureName_TimestampQuery))
        self._self, limits = ffi.new_handle(self), limits_of(adapter.handle)
        features = ffi.new("WGPUFeatureName[]", [lib.WGPUFeatureName_TimestampQuery])
        settings = {
            "requiredFeatureCount": int(self.has_timestamps),
            "requiredFeatures": features,
            "requiredLimits": limits,
            "deviceLostCallbackInfo": {"callback": _on_loss, "userdata1": self._self},
            "uncapturedErrorCallbackInfo": {"callback": _on_error, "userdata1": self._self},
        }
        answer: list[Any] = []
        request = {"callback": _on_opening, "userdata1": ffi.new_handle(answer)}
        lib.wgpuAdapterRequestDevice(adapter.handle, ffi.new("WGPUDeviceDescriptor*", settings), request)
        if not answer[0]:
            raise StropError(f"{adapter.name} cannot be opened: {answer[1]}")
        self.handle, self.queue = answer[0], lib.wgpuDeviceGetQueue(answer[0])
        self._pipelines: weakref.WeakValueDictionary[str, Pipeline] = weakref.WeakValueDictionary()
        self._staged = 0
        self._abandoned: list[Any] = []  # what a callback may still write to

    def check(self) -> None:
        """Raises the error of this thread's last calls, if they had one."""
        error = vars(_errors).pop("first", None)
        if self.loss:
            raise StropError(f"the GPU was lost, and the model must be opened again: {self.loss}")
        if error:
            raise StropError(error)

    def _checked(self, handle: Any, release: Any) -> Any:
        handle = owned(handle, release)
        self.check()
        return handle

    def buffer(self, size: int, use: str = "storage") -> Buffer:
        """Of zeros."""
        size = max(size + -size % 16, 16)
        descriptor = ffi.new("WGPUBufferDescriptor*", {"usage": _USAGES[use], "size": size})
        return Buffer(self._checked(lib.wgpuDeviceCreateBuffer(self.handle, descriptor), lib.wgpuBufferRelease), size)

    def write(self, buffer: Buffer, array: Array) -> None:
        """It takes effect before the next submission's commands."""
        data = np.ascontiguousarray(array).reshape(-1).view(U8)
        data = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
        for start in range(0, data.size, _MOST_STAGED):
            if self._staged >= _MOST_STAGED:
                self.submit(None)
                self.wait()
            piece = data[start : start + _MOST_STAGED]
            lib.wgpuQueueWriteBuffer(self.queue, buffer.handle, start, ffi.from_buffer(piece), piece.size)
            self._staged += piece.size
            self.check()

    def pipeline(self, shader: ShaderText) -> Pipeline:
        if (pipeline := self._pipelines.get(shader.text)) is None:
            pipeline = self._pipelines[shader.text] = self._compiled(shader)
        return pipeline

    def _compiled(self, shader: ShaderText) -> Pipeline:
        """The check that loops end is left out: they are counted, and it would cost a product a quarter of its time."""
        code, entry = view_of(shader.text), view_of("main")
        source = ffi.new("WGPUShaderSourceWGSL*", {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": code})
        descriptor = ffi.new("WGPUShaderModuleDescriptor*", {"nextInChain": ffi.cast("WGPUChainedStruct*", source)})
        module = lib.wgpuDeviceCreateShaderModuleTrusted(
            self.handle, descriptor, lib.WGPUShaderRuntimeChecks_BoundsChecks
        )
        module, layout = self._checked(module, lib.wgpuShaderModuleRelease), self._layout(shader.writes)
        layouts = ffi.new("WGPUBindGroupLayout[]", [layout])
        descriptor = ffi.new("WGPUPipelineLayoutDescriptor*", {"bindGroupLayoutCount": 1, "bindGroupLayouts": layouts})
        whole = self._checked(
            lib.wgpuDeviceCreatePipelineLayout(self.handle, descriptor), lib.wgpuPipelineLayoutRelease
        )
        settings = {"layout": whole, "compute": {"module": module, "entryPoint": entry}}
        handle = lib.wgpuDeviceCreateComputePipeline(self.handle, ffi.new("WGPUComputePipelineDescriptor*", settings))
        return Pipeline(self._checked(handle, lib.wgpuComputePipelineRelease), layout)

    def _layout(self, writes: Sequence[bool]) -> Any:
        kinds = [lib.WGPUBufferBindingType_Storage if x else lib.WGPUBufferBindingType_ReadOnlyStorage for x in writes]
        buffers = [{"type": lib.WGPUBufferBindingType_Uniform, "hasDynamicOffset": 1}, *({"type": x} for x in kinds)]
        entries = ffi.new(
            "WGPUBindGroupLayoutEntry[]",
            [{"binding": i, "visibility": lib.WGPUShaderStage_Compute, "buffer": x} for i, x in enumerate(buffers)],
        )
        descriptor = ffi.new("WGPUBindGroupLayoutDescriptor*", {"entryCount": len(buffers), "entries": entries})
        return self._checked(
            lib.wgpuDeviceCreateBindGroupLayout(self.handle, descriptor), lib.wgpuBindGroupLayoutRelease
        )

    def bind_group(self, pipeline: Pipeline, sizes: Buffer, record_bytes: int, buffers: Sequence[Buffer]) -> Any:
        bound = [(sizes, record_bytes), *((x, x.size) for x in buffers)]
        entries = ffi.new(
            "WGPUBindGroupEntry[]", [{"binding": i, "buffer": x.handle, "size": n} for i, (x, n) in enumerate(bound)]
        )
        settings = {"layout": pipeline.layout, "entryCount": len(bound), "entries": entries}
        handle = lib.wgpuDeviceCreateBindGroup(self.handle, ffi.new("WGPUBindGroupDescriptor*", settings))
        return self._checked(handle, lib.wgpuBindGroupRelease)

    @contextlib.contextmanager
    def commands(self) -> Iterator[Any]:
        """An encoder, whose commands are submitted at the end."""
        check_process()
        self.check()
        encoder = lib.wgpuDeviceCreateCommandEncoder(self.handle, ffi.NULL)
        try:
            self.check()
            yield encoder
            commands = self._checked(lib.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        self.submit(commands)

    def submit(self, commands: Any) -> None:
        """The library ends the process if it is given anything that has failed, so errors are looked for first."""
        self.check()
        self._staged = 0
        lib.wgpuQueueSubmit(self.queue, int(commands is not None), ffi.NULL if commands is None else [commands])

    def wait(self) -> None:
        self.check()
        lib.wgpuDevicePoll(self.handle, True, ffi.NULL)

    @contextlib.contextmanager
    def mapped(self, buffer: Buffer, size: int, cancel: Cancel | None = None) -> Iterator[Array]:
        """The first bytes of a buffer for downloads, once the commands that write them are done."""
        outcome = ffi.new("int*")
        request = {"callback": _on_mapping, "userdata1": outcome}
        lib.wgpuBufferMapAsync(buffer.handle, lib.WGPUMapMode_Read, 0, size, request)
        try:
            while not outcome[0]:
                self.check()
                lib.wgpuDevicePoll(self.handle, cancel is None, ffi.NULL)
                if cancel and not outcome[0]:
                    cancel.check()
                    time.sleep(_POLL)
            self.check()
            if outcome[0] != lib.WGPUMapAsyncStatus_Success:
                raise StropError("the GPU's results cannot be read")
            yield np.frombuffer(ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer.handle, 0, size), size), U8)
        finally:
            if not self.loss:
                lib.wgpuBufferUnmap(buffer.handle)
            if not outcome[0]:
                self._abandoned.append(outcome)

    def copy(self, encoder: Any, source: Buffer, target: Buffer, size: int, start: int = 0) -> None:
        """To `start` in the target."""
        if size:
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source.handle, 0, target.handle, start, size + -size % 4)

    def read(self, buffer: Buffer, size: int) -> Array:
        staging = self.buffer(size, "download")
        with self.commands() as encoder:
            self.copy(encoder, buffer, staging, size)
        with self.mapped(staging, staging.size) as data:
            return data[:size].copy()


_devices: dict[Adapter, Device] = {}
_lost: list[Device] = []  # the library may still call back with them
_opening = native_lock()


def open_device(name: str) -> Device:
    """All models share one device for each adapter, until that is lost."""
    adapter = adapter_named(name)
    check_process()
    with _opening:
        if adapter not in _devices or _devices[adapter].loss:
            _lost.extend(filter(None, [_devices.get(adapter)]))
            _devices[adapter] = Device(adapter)
        return _devices[adapter]

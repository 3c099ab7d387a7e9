"""Times dispatches by the device's own clock."""

import time
from collections.abc import Sequence

from strop.ir.types import U64
from strop.runtime.gpu.device import Device
from strop.runtime.gpu.native import ffi, lib, owned
from strop.runtime.gpu.plan import Call
from strop.runtime.gpu.recording import Recorder


class Stopwatch:
    """On a device without a clock, a time includes that of submitting and waiting."""

    def __init__(self, device: Device) -> None:
        self._device = device
        if device.has_timestamps:
            descriptor = ffi.new("WGPUQuerySetDescriptor*", {"type": lib.WGPUQueryType_Timestamp, "count": 2})
            self._queries = owned(lib.wgpuDeviceCreateQuerySet(device.handle, descriptor), lib.wgpuQuerySetRelease)
            self._writes = ffi.new("WGPUPassTimestampWrites*", {"querySet": self._queries, "endOfPassWriteIndex": 1})
            self._pass = ffi.new("WGPUComputePassDescriptor*", {"timestampWrites": self._writes})
            self._times = device.buffer(16, "times")

    def seconds(self, recorder: Recorder, calls: Sequence[Call]) -> float:
        device, start = self._device, time.perf_counter()
        with device.commands() as encoder:
            recorder.encode(encoder, calls, self._pass if device.has_timestamps else ffi.NULL)
            if device.has_timestamps:
                lib.wgpuCommandEncoderResolveQuerySet(encoder, self._queries, 0, 2, self._times.handle, 0)
        if not device.has_timestamps:
            device.wait()
            return time.perf_counter() - start
        first, last = device.read(self._times, 16).view(U64).tolist()
        return float(max(last - first, 1) * lib.wgpuQueueGetTimestampPeriod(device.queue) * 1e-9)

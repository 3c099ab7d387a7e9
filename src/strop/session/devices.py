"""Which device a model is opened for. Nothing here imports the GPU's library until a GPU is asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from strop.errors import InputError

if TYPE_CHECKING:
    from strop.runtime.gpu.device import Device


@dataclass(frozen=True)
class Placement:
    device: str = "cpu"
    precision: str = "float32"

    @staticmethod
    def of(device: str, precision: str, backend: str = "native") -> Placement:
        if not isinstance(device, str) or not (device in ("cpu", "gpu") or device.startswith("gpu:")):
            raise InputError(f"device must be 'cpu', 'gpu', or 'gpu:' and a number or a name, got {device!r}")
        if precision not in ("float32", "float16"):
            raise InputError(f"precision must be 'float32' or 'float16', got {precision!r}")
        if precision == "float16" and device == "cpu":
            raise InputError("precision 'float16' is for a GPU. A CPU computes in float32")
        if backend == "reference" and device != "cpu":
            raise InputError("the reference back end runs only on the CPU")
        return Placement(device, precision)

    @property
    def halves(self) -> bool:
        return self.precision == "float16"

    def open_gpu(self) -> Device | None:
        if self.device == "cpu":
            return None
        from strop.runtime.gpu.device import open_device

        return open_device(self.device)

"""The functions that describe ONNX Runtime's build, or set something for the whole process."""

from strop.compat.errors import Failed
from strop.compat.finder import VERSIONS

CPU = "CPUExecutionProvider"
_OTHER_PROVIDERS = (
    "Tensorrt CUDA MIGraphX OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML Dml Rknpu WebNN WebGpu Xnnpack CANN Azure"
)

seed: int | None = None
global_threads = 0


def set_seed(value: int, /) -> None:
    """For the random operators of sessions that are made later."""
    global seed
    seed = value % 2**64


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """For the sessions whose options turn `use_per_session_threads` off."""
    global global_threads
    global_threads = intra_op_num_threads


def has_collective_ops() -> bool:
    return False


def print_debug_info() -> None:
    print(get_build_info())


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    """All that ONNX Runtime has a name for. Programs check names against it."""
    return [*(f"{name}ExecutionProvider" for name in _OTHER_PROVIDERS.split()), CPU]


def get_ep_devices() -> list[object]:
    """The devices of providers that plug in: none."""
    return []


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSIONS["onnxruntime"]


def get_build_info() -> str:
    return f"strop, standing in for ONNX Runtime {get_version_string()}"


def set_default_logger_severity(severity: int, /) -> None:
    if not 0 <= severity <= 4:
        raise Failed(f"Invalid logging severity {severity}: it goes from 0 (verbose) to 4 (fatal)")


def _nothing_to_do(*arguments: object, **options: object) -> None:
    """strop has no such log, no telemetry and no GPU libraries."""


set_default_logger_verbosity = set_default_logger_callback = _nothing_to_do
disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do

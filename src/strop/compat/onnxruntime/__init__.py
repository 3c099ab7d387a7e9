"""ONNX Runtime's Python interface, as its CPU build has it."""

import sys
from importlib import import_module
from typing import Any

from strop.compat.finder import ONNXRUNTIME_TOOLS, VERSIONS
from strop.compat.onnxruntime import capi
from strop.compat.onnxruntime.binding import IOBinding
from strop.compat.onnxruntime.declared import ModelMetadata, NodeArg
from strop.compat.onnxruntime.memory import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDeviceMemoryType,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
)
from strop.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from strop.compat.onnxruntime.process import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_ep_devices,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from strop.compat.onnxruntime.session import InferenceSession
from strop.compat.onnxruntime.values import OrtValue

__version__ = version = VERSIONS["onnxruntime"]
package_name, cuda_version = "onnxruntime", ""
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDeviceMemoryType",
    "OrtExecutionProviderDevicePolicy",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

# Programs reach these through `capi` too.
vars(capi.onnxruntime_pybind11_state).update({name: globals()[name] for name in __all__ if name != "capi"})
vars(capi).update(_pybind_state=capi.onnxruntime_pybind11_state, onnxruntime_inference_collection=sys.modules[__name__])


def __getattr__(name: str) -> Any:
    # `from onnxruntime import quantization` would look for the package under this module's true name.
    if name in ONNXRUNTIME_TOOLS and sys.modules.get("onnxruntime") is sys.modules[__name__]:
        from importlib.util import find_spec

        if find_spec(f"onnxruntime.{name}"):
            return import_module(f"onnxruntime.{name}")
    raise AttributeError(f"strop's stand-in for onnxruntime has no attribute {name!r}")

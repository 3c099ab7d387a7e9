"""Where ONNX Runtime keeps its exceptions."""

from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]

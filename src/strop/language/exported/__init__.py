"""Decoders that another tool has exported, as ONNX or OpenVINO IR."""

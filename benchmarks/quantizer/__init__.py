"""Compares strop's quantizer with onnxruntime.quantization, on inputs that neither has calibrated on."""

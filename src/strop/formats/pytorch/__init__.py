"""PyTorch's programs of ATen operators."""

"""Checks and races strop on a GPU: `python -m benchmarks.gpu --help`."""

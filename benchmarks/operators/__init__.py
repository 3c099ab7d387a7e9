"""Races each operator alone against its format's own runtime: `python -m benchmarks.operators --help`."""

"""Kernels, written once in the vector language against a target's description."""

"""Runs a program on a GPU, through WebGPU. It needs no compiler."""

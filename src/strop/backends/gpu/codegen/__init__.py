"""The language that GPU kernels are written in. Only this package knows that it is printed as WGSL."""

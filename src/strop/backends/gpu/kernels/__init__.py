"""The loops of each kind of kernel, and how their threads share the work."""

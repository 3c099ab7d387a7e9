"""From a graph to a schedule: which kernels run in what order, and where each tensor lies."""

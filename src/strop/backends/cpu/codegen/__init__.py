"""The vector language: Python that writes LLVM IR, and the instruction sets that it is compiled for."""

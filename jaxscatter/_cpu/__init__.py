"""The CPU kernels. Nothing here imports Numba or LLVM until a kernel is needed."""

"""The Numba executor's kernels."""

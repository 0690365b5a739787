"""The Numba kernels, the C sources of the native executor, and their build."""

"""The kernels for a CPU, in C++."""

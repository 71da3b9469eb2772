"""The kernels for a GPU, in the Triton language."""

"""PyTorch's Inductor, on the CPU and on a GPU."""

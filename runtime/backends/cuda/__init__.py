"""NVIDIA libraries, imported on demand and without PyTorch."""

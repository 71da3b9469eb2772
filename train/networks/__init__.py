"""The PyTorch originals."""

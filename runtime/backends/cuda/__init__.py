"""Code that the GPU backends share. It needs no PyTorch."""

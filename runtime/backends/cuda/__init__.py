"""What the backends on a GPU share. It needs no PyTorch."""

"""The networks in PyTorch. These are the originals that a bundle is checked against."""

"""FGNN: factor graph neural networks."""

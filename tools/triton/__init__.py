"""Serving a bundle from Triton Inference Server."""

"""Decoding binary linear codes, with FGNN."""

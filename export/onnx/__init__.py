"""Writes the ONNX files."""

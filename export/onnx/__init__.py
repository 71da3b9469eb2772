"""Writes the ONNX files: from the network's program ("lean"), or else with PyTorch's exporter ("traced")."""

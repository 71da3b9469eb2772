"""ONNX Runtime, imported with its telemetry off unless the user has chosen otherwise."""

import os
from importlib import metadata

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, at import.

import onnxruntime as ort

__all__ = ["installed_packages", "ort"]


def installed_packages() -> dict[str, str]:
    """The version of each of the two packages that provide it."""
    names = ("onnxruntime", "onnxruntime-gpu")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}

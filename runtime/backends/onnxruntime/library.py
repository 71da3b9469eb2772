"""ONNX Runtime, imported with its telemetry off unless the user has chosen otherwise."""

import os
from importlib import metadata

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, at import.

import onnxruntime as ort

__all__ = ["TRIAL", "installed_packages", "ort"]

# An ONNX file with one ReduceMax on the two floats x.
TRIAL = bytes.fromhex(
    "0808" "3a38" "0a110a017812017922095265647563654d6178" "120174"
    "5a0f0a0178120a0a08080112040a020802" "620f0a0179120a0a08080112040a020801" "42021012"
)  # fmt: skip


def installed_packages() -> dict[str, str]:
    """The installed versions of onnxruntime and onnxruntime-gpu."""
    names = ("onnxruntime", "onnxruntime-gpu")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}

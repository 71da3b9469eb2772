"""Which backend has passed in which precision, and on what kind of device."""

from dataclasses import dataclass

EMULATION = "emulation"


@dataclass(frozen=True)
class Verdict:
    backend: str
    precision: str
    cpu: str  # The kind of device: a CPU's instructions for arithmetic, or a GPU's model.
    passed: bool
    reason: str = ""  # The first failure.


def checker_of_files(precision: str) -> str:
    """The backend on which `export` checks the ONNX files."""
    return EMULATION if precision in ("fp16", "bf16") else "onnxruntime-cpu"

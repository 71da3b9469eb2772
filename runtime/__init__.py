"""Run and verify exported bundles. Nothing here needs PyTorch."""

from graphkiln.runtime.decoding.word import Word
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, GraphkilnError, GraphkilnWarning, InputError
from graphkiln.runtime.graphs.graph import Graph
from graphkiln.runtime.model import Model, load
from graphkiln.runtime.parity import ParityReport, verify

__all__ = [
    "BackendUnavailable",
    "CheckFailed",
    "Graph",
    "GraphkilnError",
    "GraphkilnWarning",
    "InputError",
    "Model",
    "ParityReport",
    "Word",
    "load",
    "verify",
]

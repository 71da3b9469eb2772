"""Run and verify exported bundles. Nothing here needs PyTorch."""

from graphkiln.runtime.decoding.word import Word
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, GraphkilnError, GraphkilnWarning, InputError
from graphkiln.runtime.factors.graph import FactorGraph
from graphkiln.runtime.graphs.graph import Graph
from graphkiln.runtime.model import Model, load
from graphkiln.runtime.motion.skeleton import Clip
from graphkiln.runtime.parity import ParityReport
from graphkiln.runtime.verification import Verification, verify

__all__ = [
    "BackendUnavailable",
    "CheckFailed",
    "Clip",
    "FactorGraph",
    "Graph",
    "GraphkilnError",
    "GraphkilnWarning",
    "InputError",
    "Model",
    "ParityReport",
    "Verification",
    "Word",
    "load",
    "verify",
]

"""Run and verify exported bundles. Nothing here needs PyTorch."""

from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, GraphkilnError, GraphkilnWarning, InputError
from graphkiln.runtime.model import Model, load
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.verification import Verification, verify
from graphkiln.runtime.tasks.dataset import Dataset, read_factor_graphs, read_graphs
from graphkiln.runtime.tasks.decoding.word import Word
from graphkiln.runtime.tasks.factors.graph import FactorGraph
from graphkiln.runtime.tasks.graphs.graph import Graph
from graphkiln.runtime.tasks.motion.skeleton import Clip
from graphkiln.runtime.tasks.reading import reading

__all__ = [
    "BackendUnavailable",
    "CheckFailed",
    "Clip",
    "Dataset",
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
    "read_factor_graphs",
    "read_graphs",
    "reading",
    "verify",
]

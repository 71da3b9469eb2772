"""Run and verify exported bundles. Nothing here needs PyTorch."""

from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, GraphkilnError, GraphkilnWarning, InputError
from graphkiln.runtime.items.factor_graph import FactorGraph
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.items.skeleton import Clip
from graphkiln.runtime.items.word import Word
from graphkiln.runtime.model import Model, load
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.verification import Verification, verify
from graphkiln.runtime.readers.settings import reading
from graphkiln.runtime.releases.comparison import Comparison, compare
from graphkiln.runtime.tasks.dataset import Dataset, read_factor_graphs, read_graphs

__all__ = [
    "BackendUnavailable",
    "CheckFailed",
    "Clip",
    "Comparison",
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
    "compare",
    "load",
    "read_factor_graphs",
    "read_graphs",
    "reading",
    "verify",
]

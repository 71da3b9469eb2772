"""Train PPGN and FGNN: from a recipe with `train`, or in your own loop with the networks or their parts."""

from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.train.loop.training import train
from graphkiln.train.networks.fgnn.network import FGNN, FGNNLayer
from graphkiln.train.networks.ppgn.network import PPGN
from graphkiln.train.networks.ppgn.parts import PPGNBlock, masked_softmax, pool_graph, pool_nodes, standardise
from graphkiln.train.tasks.factors.encoding import FactorEncoding
from graphkiln.train.tasks.graphs.authors import import_checkpoint
from graphkiln.train.tasks.own_loop import Trained, collate, load_checkpoint, save_checkpoint

__all__ = [
    "FGNN",
    "PPGN",
    "FGNNConfig",
    "FGNNLayer",
    "FactorEncoding",
    "GraphEncoding",
    "PPGNBlock",
    "PPGNConfig",
    "Target",
    "Trained",
    "collate",
    "import_checkpoint",
    "load_checkpoint",
    "masked_softmax",
    "pool_graph",
    "pool_nodes",
    "save_checkpoint",
    "standardise",
    "train",
]

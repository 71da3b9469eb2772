"""Train PPGN and FGNN: from a recipe with `train`, or in your own loop with the modules."""

from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.train.loop.training import train
from graphkiln.train.networks.ppgn.network import PPGN
from graphkiln.train.tasks.graphs.authors import import_checkpoint
from graphkiln.train.tasks.graphs.own_loop import collate, save_checkpoint

__all__ = ["PPGN", "GraphEncoding", "PPGNConfig", "Target", "collate", "import_checkpoint", "save_checkpoint", "train"]

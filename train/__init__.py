"""Train PPGN and FGNN: from a recipe with `train`, or in your own loop with the modules."""

from graphkiln.runtime.graphs.encoding import GraphEncoding
from graphkiln.runtime.graphs.regression import Target
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.train.authors import import_checkpoint
from graphkiln.train.networks.ppgn import PPGN
from graphkiln.train.own_loop import collate, save_checkpoint
from graphkiln.train.training import train

__all__ = ["PPGN", "GraphEncoding", "PPGNConfig", "Target", "collate", "import_checkpoint", "save_checkpoint", "train"]

"""The optimisers of a run."""

import torch
from torch import nn

from graphkiln.train.settings import TrainSettings

# Muon orthogonalises a matrix's update, which makes no sense for a thin input or output layer.
_LEAST_SIDE = 16


def make_optimisers(network: nn.Module, settings: TrainSettings) -> list[torch.optim.Optimizer]:
    """AdamW for all weights; or Muon for the hidden matrices, at AdamW's scale, and AdamW for the rest."""

    def hidden(weight: torch.Tensor) -> bool:
        return settings.optimiser == "muon" and weight.ndim == 2 and min(weight.shape) >= _LEAST_SIDE

    matrices = [weight for weight in network.parameters() if hidden(weight)]
    rest = [weight for weight in network.parameters() if not hidden(weight)]
    decay = settings.weight_decay
    adam = torch.optim.AdamW(rest, betas=(0.9, settings.beta2), weight_decay=decay, fused=True)
    if not matrices:
        return [adam]
    return [adam, torch.optim.Muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw")]

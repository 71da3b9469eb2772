"""The optimisers of a run."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from graphkiln.train.settings import TrainSettings

# Muon orthogonalises a matrix's update, which makes no sense for a thin input or output layer.
_LEAST_SIDE = 16
_MOMENTUM = 0.95
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


class Muon(torch.optim.Optimizer):
    """Jordan et al., 2024, with Nesterov momentum, in fp32 and with equal shapes batched.

    PyTorch's Muon iterates in bf16. On a CPU without bf16 instructions, that takes most of a training step.
    """

    def __init__(self, matrices: list[nn.Parameter], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 1e-3, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,), by_shape = self.param_groups, defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        for shape, weights in by_shape.items():
            gradients, momenta = [x.grad for x in weights], [self.state[x]["momentum_buffer"] for x in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            updates = _orthogonalised(torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM))
            updates = updates.contiguous() * (0.2 * max(shape) ** 0.5 * group["lr"])  # AdamW's root mean square.
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, updates.unbind())


def _orthogonalised(x: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz steps, which bring each matrix's singular values near 1."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalised(x.mT).mT
    a, b, c = _QUINTIC
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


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
    return [adam, Muon(matrices, decay)]

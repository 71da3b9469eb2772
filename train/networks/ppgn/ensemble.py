"""Several PPGNs that train side by side, and are stored as one.

Channels never mix outside a linear layer. So networks laid side by side are one wider PPGN whose weights are
block-diagonal, and every backend runs that as it would any other.

The stored network outputs each member's answer. Parity is checked on those, and the runtime then takes their mean and
spread.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.ppgn.network import INPUT_LAYERS, PPGN

_QUIET_START = 0.1  # A factor on the first weights of the output layers.


def resized(config: PPGNConfig, factor: float) -> PPGNConfig:
    """The config of `factor` such networks side by side."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(PPGNConfig)}
    widths, hidden = (tuple(round(factor * w) for w in each) for each in (config.widths, config.head_widths))
    width = widths[0] if isinstance(config.width, int) else widths
    return dataclasses.replace(PPGNConfig(**values), width=width, head_widths=hidden)


class _WithExtras(nn.Linear):
    """An output layer with further outputs, for training alone."""

    def __init__(self, inputs: int, outputs: int, extras: int) -> None:
        super().__init__(inputs, outputs)
        self.extra = nn.Linear(inputs, extras) if extras else None
        for layer in filter(None, [self, self.extra]):
            nn.init.xavier_uniform_(layer.weight, _QUIET_START)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([super().forward(x), self.extra(x)], dim=-1) if self.extra else super().forward(x)


class Ensemble(Network):
    """The members as separate modules, for training. The output is (B, members, outputs + extras).

    An input channel that is not `used` starts at weight 0. It gets no gradient, and so stays there.
    """

    def __init__(self, config: PPGNConfig, members: int, used: Tensor, bias: Tensor, extras: int) -> None:
        super().__init__()
        self.config, self.channels, self.outputs = config, len(used), len(bias)
        self.members = nn.ModuleList(self._member(used, bias, extras) for _ in range(members))

    @torch.no_grad()
    def _member(self, used: Tensor, bias: Tensor, extras: int) -> PPGN:
        network = PPGN(self.config, self.channels, self.outputs)
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear) and name.startswith(INPUT_LAYERS):
                layer.weight[:, : self.channels] *= used
            elif isinstance(layer, nn.Linear) and name.endswith("m4_input"):
                nn.init.eye_(layer.weight)  # Each later block starts as a residual one.
        for head in network.heads.children():
            assert isinstance(head, nn.ModuleList)
            head[-1] = last = _WithExtras(head.get_parameter(f"{len(head) - 1}.weight").shape[1], self.outputs, extras)
            last.bias.copy_(bias / len(network.heads))
        return network

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        return torch.stack([member(inputs) for member in self.members], dim=1), []

    def bulk_layers(self) -> list[str]:
        return []

    def finished(self) -> PPGN:
        """Join the members into one PPGN. Its outputs are each member's in turn, without the extras."""
        count = len(self.members)
        with torch.random.fork_rng(devices=[]):
            whole = PPGN(resized(self.config, count), self.channels, count * self.outputs)
        states = [member.state_dict() for member in self.members]
        whole.load_state_dict({name: _joined(name, [state[name] for state in states]) for name in whole.state_dict()})
        return whole.eval()


def _joined(name: str, parts: list[Tensor]) -> Tensor:
    if parts[0].ndim == 1 or name.startswith(INPUT_LAYERS):
        return torch.cat(parts)
    if name.startswith("heads.") and name.endswith(".0.weight"):  # It reads the diagonal's pool, and then the rest's.
        return torch.cat([torch.block_diag(*(part.chunk(2, dim=1)[half] for part in parts)) for half in (0, 1)], dim=1)
    joined: Tensor = torch.block_diag(*parts)
    return joined

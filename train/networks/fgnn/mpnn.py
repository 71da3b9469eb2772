"""The FGNN paper's baseline, equation 5: messages between variables, with no state on the factors.

Two variables are neighbours if they share a factor, and that factor's input features go with their message.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from graphkiln.train.networks.fgnn.structure import Structure


class PairwiseMessages(nn.Module):
    """f_i = max over neighbours j of Q M([f_i, f_j, g_c]), for the factors c of one type."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_factor = nn.Linear(width, width)
        self.from_receiver, self.from_sender, self.q = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, g: Tensor, f: Tensor, structure: Structure) -> Tensor:
        """By variable, the largest message through each of its factors."""
        receivers = structure.by_factor(self.from_factor(g), self.from_receiver(f))
        return structure.regrouped(structure.from_others(receivers, self.from_sender(f), lambda x: self.q(x.relu())))


class PairwiseLayer(nn.Module):
    def __init__(self, width: int, types: int, update: nn.Module) -> None:
        super().__init__()
        self.messages, self.update = nn.ModuleList(PairwiseMessages(width) for _ in range(types)), update

    def forward(
        self, f: Tensor, g: Sequence[Tensor], structures: Sequence[Structure], f0: Tensor, g0: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        arriving = [each(own, f, structure) for each, own, structure in zip(self.messages, g0, structures, strict=True)]
        return self.update(f, structures[0].max_at_variables(arriving, structures), f0), g

"""An FGNN that decodes any binary linear code."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from graphkiln.runtime.tasks.decoding.config import LARGEST_LLR
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.network import FGNN
from graphkiln.train.networks.fgnn.structure import structure_of


class Decoder(Network):
    """Reads each bit's |LLR| and the syndrome of the hard decisions, and says which of those to flip.

    It never sees the signs, so its error rate does not depend on the codeword; and no weight belongs to a
    bit or a check, so it runs on any code. It learns the noise level from the word itself.
    """

    def __init__(self, config: FGNNConfig) -> None:
        super().__init__()
        self.read_bit = nn.Linear(3, config.width)
        self.read_word = nn.Linear(config.width, config.width)
        self.embed_bit = nn.Linear(config.width, config.width)
        self.embed_check = nn.Linear(2, config.width)
        self.fgnn = FGNN(config, [EdgeKind("shared")])
        self.flip = nn.Linear(config.width, 1)

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """llr (B, n), syndrome (B, m) and the code's tables -> posterior LLRs, and each layer's features."""
        llr, syndrome = inputs["llr"], inputs["syndrome"]
        magnitude = llr.abs().clamp(max=LARGEST_LLR)
        bit = [2 * magnitude.log1p() - 3, 4 * (-magnitude / 2).exp() - 1, inputs["bit_degree"].expand_as(llr)]
        h = self.read_bit(torch.stack(bit, dim=-1)).relu()
        f = self.embed_bit((h + self.read_word(h.mean(1, keepdim=True))).relu())
        g = self.embed_check(torch.stack([2 * syndrome - 1, inputs["check_degree"].expand_as(syndrome)], dim=-1))
        features = self.fgnn(f, [g], [structure_of(inputs)])
        return self.posterior(llr, features[-1]), features

    def bulk_layers(self) -> list[str]:
        return self.linear_layers("fgnn.")

    def posterior(self, llr: Tensor, f: Tensor) -> Tensor:
        flip = self.flip(f)[..., 0]
        return torch.where(llr > 0, -flip, flip)

"""The architecture of the decoder that contains sum-product, and the constants that all its forms share."""

from dataclasses import dataclass

from graphkiln.runtime.schema import require

CERTAIN = 1000.0  # The prior of a bit whose LLR is infinite.
LARGEST_MESSAGE = 20.0
LARGEST_LLR = 100.0  # For the paper's decoder. A larger one would lie outside all that it has seen.


@dataclass(frozen=True)
class DecoderConfig:
    rounds: int = 50  # The most rounds. A word stops once its checks hold.
    channel_width: int = 32  # The width of the network that turns what was received into priors.
    message_width: int = 8  # The width of the network that corrects each message.

    def __post_init__(self) -> None:
        require(1 <= self.rounds <= 1000, "rounds", self.rounds, "from 1 to 1000")
        for name in ("channel_width", "message_width"):
            require(1 <= getattr(self, name) <= 64, name, getattr(self, name), "from 1 to 64")

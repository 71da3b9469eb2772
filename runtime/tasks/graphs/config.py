"""PPGN's architecture, and the paper's named ones."""

from dataclasses import dataclass
from typing import Literal

from graphkiln.runtime.program.operators import Pooling
from graphkiln.runtime.schema import require, unknown


@dataclass(frozen=True)
class PPGNConfig:
    """The architecture of a `PPGN`. Each field is the `model` setting of that name in docs/training.md."""

    width: int | tuple[int, ...] = 64  # b: one for all blocks, or a list with one for each.
    blocks: int = 3  # Not read if `width` is a list.
    depth: int = 2  # d: the layers in m1 and m2.
    head: Literal["per-block", "mlp"] = "per-block"  # The paper's suffix (ii) or (i).
    head_widths: tuple[int, ...] = (512, 256)  # The hidden layers of the "mlp" head.
    pooling: Pooling = "max"
    relu_after_m4: bool = False  # As in the authors' TensorFlow code, which gave the paper's figures.
    normalise: bool = False  # Standardise each channel per graph, after the product and after m4.
    epsilon: float = 1e-5  # Added to that variance. A nearly constant channel's rounding grows by up to its -1/2 power.
    product: bool = True  # Without it, m4 reads m1(X) alone; at order 3, section 5's sums.
    linear: bool = False  # m4 reads X through all 15 linear equivariant operations.
    order: Literal[2, 3] = 2  # Features on pairs, or on triples.
    sum_scale: float = 1.0  # A factor on every sum over nodes; about 1 / n keeps activations near 1.
    radial_basis: int = 0  # Gaussians of the distance, added to the input of a model with coordinates.
    # `normalise` turns a graph of one node into zeros. With this, such a graph keeps its features.
    # Training turns it on if the data has such a graph.
    lone_nodes: bool = False

    def __post_init__(self) -> None:
        require(1 <= self.blocks <= 1000, "blocks", self.blocks, "from 1 to 1000")
        require(self.widths and min(self.widths) >= 1, "width", self.width, "at least 1 for each block")
        require(self.depth >= 1, "depth", self.depth, "at least 1")
        require(min(self.head_widths, default=1) >= 1, "head_widths", self.head_widths, "positive")
        require(self.order == 2 or not self.linear, "linear", self.linear, "false at order 3")
        require(self.epsilon > 0, "epsilon", self.epsilon, "positive")
        require(self.sum_scale > 0, "sum_scale", self.sum_scale, "positive")
        require(self.radial_basis >= 0, "radial_basis", self.radial_basis, "at least 0")

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.width,) * self.blocks if isinstance(self.width, int) else tuple(self.width)

    @property
    def on_colours(self) -> bool:
        """Whether the network has a colour form. Linear equivariant layers refine faster than 2-FWL's rounds."""
        return self.order == 2 and self.product and not self.linear

    @property
    def unread(self) -> dict[str, str]:
        """The settings that the others leave without effect, and why."""
        reasons = {
            "blocks": len(self.widths) != self.blocks and f"width lists {len(self.widths)} blocks",
            "head_widths": self.head != "mlp" and "the head is not mlp",
            "epsilon": not self.normalise and "normalise is false",
            "lone_nodes": not self.normalise and "normalise is false",
        }
        return {name: reason for name, reason in reasons.items() if reason}

    @staticmethod
    def preset(name: str) -> "PPGNConfig":
        if name not in PRESETS:
            raise unknown("preset", name, PRESETS)
        return PRESETS[name]


_ABLATION = (32, 64, 256)
PRESETS = {
    # Section 7's three architectures.
    "network-1": PPGNConfig(400, relu_after_m4=True),
    "network-2": PPGNConfig(400, head="mlp", relu_after_m4=True),
    "network-3": PPGNConfig(256, depth=3, relu_after_m4=True),
    # The paper's comparison of equivariant layers.
    "mp": PPGNConfig(_ABLATION, relu_after_m4=True),
    "mp+lin": PPGNConfig(_ABLATION, relu_after_m4=True, linear=True),
    "lin": PPGNConfig(_ABLATION, relu_after_m4=True, linear=True, product=False),
    "mlp": PPGNConfig(_ABLATION, relu_after_m4=True, product=False),
}

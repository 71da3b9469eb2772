"""The settings of the training loop: a recipe's [train] table."""

from dataclasses import dataclass
from typing import Literal

from graphkiln.runtime import limits
from graphkiln.runtime.schema import require


@dataclass(frozen=True)
class TrainSettings:
    epochs: int = 50
    batch_size: int = 32
    optimiser: Literal["adam", "muon"] = "adam"
    learning_rate: float = 1e-3
    schedule: Literal["linear", "step"] = "linear"  # "linear" takes the learning rate down to 0.
    decay: float = 1.0  # "step" multiplies the learning rate by this every `decay_every` epochs.
    decay_every: int = 20
    warmup_steps: int = 0
    beta2: float = 0.999  # Adam's.
    weight_decay: float = 0.0  # Decoupled, as in AdamW.
    clip: float = 0.0  # The largest gradient norm; 0 for no limit.
    bf16: bool = False  # Autocast. Slow on a CPU without bf16 instructions.
    start_from: str = ""  # A checkpoint of the same architecture, to fine-tune.
    seed: int = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int = 0  # 0 leaves it to PyTorch.

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate", "decay", "decay_every"):
            require(getattr(self, name) > 0, f"train.{name}", getattr(self, name), "positive")
        for name in ("warmup_steps", "weight_decay", "clip", "seed", "threads"):
            require(getattr(self, name) >= 0, f"train.{name}", getattr(self, name), "at least 0")
        require(self.threads <= limits.THREADS, "train.threads", self.threads, f"at most {limits.THREADS}")
        require(0 <= self.beta2 < 1, "train.beta2", self.beta2, "at least 0 and below 1")

    @property
    def unread(self) -> dict[str, str]:
        """The settings that the others leave without effect, and why."""
        return dict.fromkeys(["decay", "decay_every"], "the schedule is not step") if self.schedule != "step" else {}

    def rate(self, step: int, steps_per_epoch: int) -> float:
        if self.schedule == "linear":
            factor = 1 - step / (self.epochs * steps_per_epoch)
        else:
            factor = self.decay ** (step // steps_per_epoch // self.decay_every)
        return self.learning_rate * factor * min(1, (step + 1) / max(1, self.warmup_steps))

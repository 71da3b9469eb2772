"""A run's state after a whole epoch, from which it goes on exactly as if it had not stopped."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.manifest import read_manifest, write_manifest
from graphkiln.train.checkpoint import read_tensors, write_tensors

_TENSORS = "state.safetensors"


@dataclass
class Progress:
    identity: dict[str, Any]  # The settings and the data's fingerprint, by dotted name.
    history: tuple[dict[str, float], ...] = ()  # One entry for each finished epoch.
    best_epoch: int = 0
    seconds: float = 0.0


@dataclass
class State:
    network: nn.Module
    optimisers: list[torch.optim.Optimizer]
    progress: Progress
    best: dict[str, Tensor] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        tensors = {f"network/{name}": value for name, value in self.network.state_dict().items()}
        tensors |= {f"best/{name}": value for name, value in self.best.items()}
        for k, optimiser in enumerate(self.optimisers):
            for index, moments in optimiser.state_dict()["state"].items():
                tensors |= {f"{k}.{index}/{name}": value for name, value in moments.items()}
        with publish(folder, force=True, folder=True) as draft:
            write_tensors(draft / _TENSORS, tensors)
            write_manifest(draft, "training state", self.progress)

    def restore(self, folder: Path) -> None:
        progress, _ = read_manifest(folder, "training state", Progress)
        started = with_split_seed(progress.identity)
        for key, value in self.progress.identity.items():
            if started.get(key, value) != value:
                raise InputError(
                    f"{folder} was started with {key} = {started[key]}, not {value}; "
                    "resume with the same settings and data, or start again with --force"
                )
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in read_tensors(folder / _TENSORS).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor.clone()
        self.network.load_state_dict(groups.pop("network"))
        self.best, self.progress = groups.pop("best"), progress
        for k, optimiser in enumerate(self.optimisers):
            own = {int(key.partition(".")[2]): groups[key] for key in groups if key.startswith(f"{k}.")}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": own})


def with_split_seed(identity: dict[str, Any]) -> dict[str, Any]:
    """Fill in `data.split_seed`. A run that recorded none drew its split with `train.seed`."""
    return {"data.split_seed": identity.get("train.seed")} | identity

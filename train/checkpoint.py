"""The checkpoint format: safetensors weights, and a manifest with all that is needed to use them."""

import dataclasses
import json
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from graphkiln.runtime.chemistry.probes import Readings, readings
from graphkiln.runtime.errors import BackendUnavailable, InputError, located
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.bundle import CHECKPOINT, open_bundle
from graphkiln.runtime.store.manifest import (
    MODULE,
    NAME,
    WEIGHTS,
    CheckpointManifest,
    kind_of,
    read_manifest,
    write_manifest,
)
from graphkiln.runtime.tasks.graphs.codec import molecule_style
from graphkiln.train.data.splits import SPLITS, Splits, listed_splits
from graphkiln.train.networks.base import Network
from graphkiln.train.task import Task, task_class


@dataclass(frozen=True)
class Checkpoint:
    task: Task
    network: Network
    training: dict[str, Any] = dataclasses.field(default_factory=dict)
    splits: Splits | None = None
    readings: Readings | None = None  # How RDKit read some test molecules, when this was first stored.


def write_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    file.write_bytes(safetensors.torch.save({k: v.detach().cpu().contiguous() for k, v in tensors.items()}))


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"{file.name} cannot be read ({error}); copy it again") from None


def write_checkpoint(checkpoint: Checkpoint, out: Path, *, force: bool) -> None:
    task, module = checkpoint.task.storable(), checkpoint.network.own
    state = {name: value.clone() for name, value in module.state_dict().items() if isinstance(value, Tensor)}
    described = {"name": task.name, **dataclasses.asdict(task)}
    if module is not checkpoint.network:  # No code is stored, so the task's own settings do not describe it.
        described["model"] = {MODULE: f"{type(module).__module__}.{type(module).__qualname__}"}
    elif broken := next((name for name, tensor in state.items() if not tensor.isfinite().all()), None):
        raise InputError(f"the weight {broken} holds NaN or infinity; the network diverged, so train it again")
    with publish(out, force=force, folder=True) as folder:
        write_tensors(folder / WEIGHTS, state)
        if checkpoint.splits:
            (folder / SPLITS).write_text(json.dumps(dataclasses.asdict(checkpoint.splits), separators=(",", ":")))
        count = sum(parameter.numel() for parameter in checkpoint.network.parameters())
        read = checkpoint.readings or _readings(task)
        write_manifest(folder, "checkpoint", CheckpointManifest(described, count, checkpoint.training, read))


def _readings(task: Task) -> Readings | None:
    style = molecule_style(task.codec)
    return readings(style) if style and find_spec("rdkit") else None


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A checkpoint, or the one inside a bundle, with its network in evaluation mode."""
    task, folder, manifest, files = _open(Path(path))
    if manifest.module:
        raise BackendUnavailable(
            f"this needs the PyTorch original, and a bundle holds none of the code of {manifest.module}; "
            "`verify` and `bench` take it as --module package:factory, and anything else needs a new export"
        )
    with located(folder / NAME):
        network = task.network().eval()
        try:
            network.load_state_dict(read_tensors(folder / WEIGHTS))
        except RuntimeError as error:
            raise InputError(f"it does not describe {WEIGHTS} ({error}); copy the checkpoint again") from None
        return Checkpoint(task, network, manifest.training, listed_splits(folder, files), manifest.readings)


def read_task(path: Path) -> Task:
    """Read the task without building its network, so that this works for the bundle of a user's module too."""
    return _open(path)[0]


def _open(path: Path) -> tuple[Task, Path, CheckpointManifest, dict[str, str]]:
    if kind_of(path) == "bundle":
        codec, (task, *rest) = open_bundle(path).codec, _open(path / CHECKPOINT)
        return task.adopt(codec), *rest  # type: ignore[return-value]
    manifest, files = read_manifest(path, "checkpoint", CheckpointManifest)
    with located(path / NAME):
        if WEIGHTS not in files:
            raise InputError(f"it has no hash for {WEIGHTS}; copy the checkpoint again")
        kind = task_class((settings := dict(manifest.task)).pop("name", None))
        settings |= {"model": kind.module_settings} if manifest.module else {}
        return parse(kind, settings, "task"), path, manifest, files

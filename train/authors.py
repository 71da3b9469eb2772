"""Checkpoints of the PPGN authors' PyTorch code.

They hold weights but no configuration, so the architecture is read off the shapes:

    reg_blocks.{i}.mlp{1,2}.convs.{j}   (out, in, 1, 1)
    reg_blocks.{i}.skip.conv            (out, in + out, 1, 1), m4 on [input, product]
    fc_layers.{k}.fc                    one (classes, 2 width) a block, or an MLP after the last block
"""

import os
from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor

from graphkiln.runtime.atomic import check_target
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.graphs.encoding import GraphEncoding
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.networks.ppgn import PPGNConfig
from graphkiln.train.tasks.classification import ClassificationTask

_NOT_THEIRS = "is it a checkpoint of the PPGN authors' PyTorch code?"


def import_checkpoint(file: str | os.PathLike[str], *, out: str | os.PathLike[str], force: bool = False) -> Checkpoint:
    """Convert a checkpoint of the authors' code, and write it to `out`."""
    file, out = Path(file), Path(out)
    check_target(out, force=force, folder=True, inputs=[file])
    weights = _load(file)
    with located(file):
        try:
            config, channels, outputs = _architecture(weights)
            # Their labels index the channels after the first, and their classes count from 0.
            encoding = GraphEncoding("authors", node_labels=tuple(range(channels - 1)))
            task = ClassificationTask(config, encoding, tuple(range(outputs)))
            network = task.network().eval()
            network.load_state_dict(_renamed(weights, config))
        except KeyError as error:
            raise InputError(f"it has no weight {error.args[0]}; {_NOT_THEIRS}") from None
        except (RuntimeError, IndexError) as error:
            raise InputError(f"its weights do not fit together ({error}); {_NOT_THEIRS}") from None
        if outputs < 2:
            raise InputError("it has one output, so it is no classifier")
        checkpoint = Checkpoint(task, network, {"imported_from": file.name})
        write_checkpoint(checkpoint, out, force=force)
    return checkpoint


def _load(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise InputError(f"{file} is not a file; give the .tar that the authors' code saved")
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler lets many kinds through.
        raise InputError(f"{file} is not a whole torch.save file of plain weights; {_NOT_THEIRS}") from None
    weights = content.get("model_state_dict", content) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{file} holds no model_state_dict; {_NOT_THEIRS}")
    return {str(name).removeprefix("module."): value for name, value in weights.items()}


def _architecture(weights: dict[str, Tensor]) -> tuple[PPGNConfig, int, int]:
    def series(pattern: str) -> list[torch.Size]:
        names = takewhile(weights.__contains__, map(pattern.format, count(1)))
        return [weights[name].shape for name in (pattern.format(0), *names)]

    first = series("reg_blocks.0.mlp1.convs.{}.weight")
    widths = tuple(shape[0] for shape in series("reg_blocks.{}.skip.conv.weight"))
    head = series("fc_layers.{}.fc.weight")
    outputs = head[-1][0]
    per_block = [tuple(shape) for shape in head] == [(outputs, 2 * width) for width in widths]
    hidden = PPGNConfig().head_widths if per_block else tuple(shape[0] for shape in head[:-1])
    return (
        PPGNConfig(widths, len(widths), len(first), "per-block" if per_block else "mlp", hidden),
        first[0][1],
        outputs,
    )


def _renamed(weights: dict[str, Tensor], config: PPGNConfig) -> dict[str, Tensor]:
    left, ours = dict(weights), {}

    def move(theirs: str, name: str) -> None:
        ours[f"{name}.weight"] = left.pop(f"{theirs}.weight").flatten(1)
        ours[f"{name}.bias"] = left.pop(f"{theirs}.bias")

    for i, width in enumerate(config.widths):
        for m in (1, 2):
            for j in range(config.depth):
                move(f"reg_blocks.{i}.mlp{m}.convs.{j}", f"blocks.{i}.m{m}.{j}")
        move(f"reg_blocks.{i}.skip.conv", f"blocks.{i}.m4_input")
        m4 = ours[f"blocks.{i}.m4_input.weight"]
        ours[f"blocks.{i}.m4_input.weight"], ours[f"blocks.{i}.m4_product.weight"] = (
            m4[:, :-width],
            m4[:, -width:],
        )
    per_block = config.head == "per-block"
    for k in range(len(config.widths) if per_block else len(config.head_widths) + 1):
        move(f"fc_layers.{k}.fc", f"heads.{k}.0" if per_block else f"heads.0.{k}")
    if left:
        raise InputError(f"the weight {next(iter(left))} belongs to no layer of PPGN, and would be lost; {_NOT_THEIRS}")
    return ours

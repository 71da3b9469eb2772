"""Checkpoints of the PPGN authors' PyTorch code.

They hold weights but no configuration, so the architecture is read off the shapes:

    reg_blocks.{i}.mlp{1,2}.convs.{j}   (out, in, 1, 1)
    reg_blocks.{i}.skip.conv            (out, in + out, 1, 1), m4 on [input, product]
    fc_layers.{k}.fc                    one (classes, 2 width) a block, or an MLP after the last block
"""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor

from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.errors import CheckFailed, InputError, located
from graphkiln.runtime.items import arrays
from graphkiln.runtime.parity.comparison import compare, measure_spread
from graphkiln.runtime.readers.text.matrices import read_rows
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.store.atomic import check_target
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.runtime.tasks.graphs.codec import Source
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.recipe import load_recipe
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from graphkiln.train.tasks.graphs.regression import RegressionTask
from graphkiln.train.tasks.graphs.task import GraphTask

_NOT_THEIRS = "is it a checkpoint of the PPGN authors' PyTorch code?"
_FIRST_WEIGHT = "reg_blocks.0.mlp1.convs.0.weight"
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # Around any part.


# Their QM9 input is 13 atom features, distance, adjacency and 4 bond types. Ours has adjacency first, distance last.
_QM9_CHANNELS = [14, *range(13), 15, 16, 17, 18, 13]
_QM9_ENCODING = GraphEncoding(
    node_labels=("H", "C", "N", "O", "F"),
    node_features=Scaling.identity(8),
    edge_labels=("single", "double", "triple", "aromatic"),
    distances=True,
)


def import_checkpoint(
    file: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    target_names: Sequence[str] = (),
    expect: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Checkpoint:
    """Convert a checkpoint of the PPGN authors' code, and write it to `out`.

    A QM9 checkpoint needs the `mean` and `std` by which its targets were standardised. `expect` is a file of their
    code's outputs on `data`, with a row for each item. If the import does not give those outputs, nothing is written.
    """
    file, out = Path(file), Path(out)
    check_target(out, force=force, folder=True, inputs=[file, expect, data])
    if (expect is None) != (data is None):
        raise InputError("--expect and --data go together: your code's outputs, and the items that gave them")
    weights = _load(file)
    with located(file):
        try:
            config, channels, outputs = _architecture(weights)
            ours = _renamed(weights, config)
            task: GraphTask
            if channels == len(_QM9_CHANNELS) and (outputs in (1, 12) or len(mean)):
                source = Source(MoleculeStyle("authors", hydrogens=True, coordinates=True), skip_invalid=True)
                task = RegressionTask(config, _QM9_ENCODING, _targets(outputs, mean, std, target_names), source=source)
                for layer in ("m1.0", "m2.0", "m4_input"):
                    ours[f"blocks.0.{layer}.weight"] = ours[f"blocks.0.{layer}.weight"][:, _QM9_CHANNELS]
            elif outputs < 2 or len(mean) or len(std) or len(target_names):
                raise InputError(f"only a QM9 network, which has 19 input channels, has targets; this has {channels}")
            else:  # Their labels index the channels after the first, and their classes count from 0.
                encoding = GraphEncoding("authors", node_labels=tuple(range(channels - 1)))
                task = ClassificationTask(config, encoding, tuple(range(outputs)))
            network = task.network().eval()
            network.load_state_dict(ours)
        except KeyError as error:
            raise InputError(f"it has no weight {error.args[0]}; {_NOT_THEIRS}") from None
        except (RuntimeError, IndexError) as error:
            raise InputError(f"its weights do not fit together ({error}); {_NOT_THEIRS}") from None
    checkpoint = Checkpoint(task, network, {"imported_from": file.name})
    if expect is not None and data is not None:
        checkpoint.training["expected_outputs"] = _check_outputs(checkpoint, Path(data), Path(expect))
    write_checkpoint(checkpoint, out, force=force)
    return checkpoint


def _targets(outputs: int, mean: Sequence[float], std: Sequence[float], names: Sequence[str]) -> tuple[Target, ...]:
    if len(mean) != outputs or len(std) != outputs or len(names) not in (0, outputs):
        raise InputError(
            f"it is a QM9 network, and does not hold the scaling of its targets. Pass --mean and --std, each with "
            f"{outputs} values from your training set (0 and 1 keep the raw outputs). You may name each with --target"
        )
    units = load_recipe("qm9", {}).data.units
    names = list(names) or (list(units) if outputs == len(units) else [f"target_{k}" for k in range(outputs)])
    return tuple(Target(name, m, s, units.get(name, "")) for name, m, s in zip(names, mean, std, strict=True))


def _check_outputs(checkpoint: Checkpoint, data: Path, expect: Path) -> dict[str, float]:
    codec, original = checkpoint.task.codec, Original(checkpoint)
    records, rows = list(codec.read(data, ReadOptions())), list(read_rows(expect))
    [outputs] = codec.output.shape({})
    if len(rows) == 1 and outputs == 1:  # A flat array.
        rows = [(f"{expect}, value {k}", value[None]) for k, value in enumerate(rows[0][1])]
    if len(rows) != len(records) or any(len(row) != outputs for _, row in rows):
        raise InputError(f"{expect} must have {len(records)} rows of {outputs} outputs, one for each item of {data}")
    cases = []
    for record, (place, row) in zip(records, rows, strict=True):
        with located(record.place):
            cases.append((Case(place, record.item, arrays.reals(place, row)), original(record.item)))
    spread = measure_spread(codec, [case for case, _ in cases])
    worst = max((compare(codec, spread, *pair) for pair in cases), key=lambda deviation: deviation.worst)
    if worst.worst > FP32_TOLERANCE:
        raise CheckFailed(
            f"the import does not give the expected outputs, so nothing was written. {worst.case.name}: "
            f"{worst.describe()}. Check the items' order, their labels or features, and any target scaling"
        )
    return {"items": len(cases), "max_error": worst.worst}


def _load(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise InputError(f"{file} is not a file; give the .tar that the authors' code saved")
    try:
        with torch.serialization.safe_globals([Namespace]):  # Lightning keeps a script's arguments.
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler lets many kinds through.
        raise InputError(f"{file} is not a whole torch.save file of plain weights; {_NOT_THEIRS}") from None
    weights = content.get("model_state_dict", content.get("state_dict", content)) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{file} holds no model_state_dict; {_NOT_THEIRS}")
    with located(file):
        return _unwrapped(weights)


def _unwrapped(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Strip the prefixes that DataParallel, torch.compile and a Lightning module add to the weights' names."""
    bare = {name: ".".join(part for part in str(name).split(".") if part not in _WRAPPERS) for name in weights}
    firsts = [name for name in weights if bare[name].endswith(_FIRST_WEIGHT)]
    if len(firsts) > 1:
        raise InputError(f"it holds several networks ({', '.join(firsts)}); save the state_dict of the one to import")
    prefix = bare[firsts[0]].removesuffix(_FIRST_WEIGHT) if firsts else ""
    # A loss beside the network may have weights for its classes, which change no answer.
    kept = (name for name in weights if bare[name].startswith(prefix) or not re.match("loss|criterion", bare[name]))
    return {bare[name].removeprefix(prefix): weights[name] for name in kept}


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

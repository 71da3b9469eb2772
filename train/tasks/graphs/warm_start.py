"""`train.start_from` for PPGN. New data may have other labels, so weights are matched by name and not by position.

New labels, classes and targets start fresh, and those that the new data lacks are dropped. Features keep the
checkpoint's scaling. The head is rescaled to the new targets' mean and deviation, so the first answers are the
checkpoint's.
"""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphkiln.runtime.errors import GraphkilnWarning, InputError
from graphkiln.runtime.tasks.graphs.codec import GraphCodec
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.train.networks.ppgn.network import INPUT_LAYERS

# A target whose mean or deviation has moved by this many deviations is another quantity under the same name.
_ANOTHER_QUANTITY = 10


def scaled_alike(new: GraphEncoding, old: GraphEncoding) -> GraphEncoding:
    """The new data's vocabulary, with features scaled as the old weights expect them."""
    if new.style != old.style:
        raise InputError(f"it has the encoding {old.style!r}; set data.encoding to the same")
    kept = {}
    for name in ("node_features", "edge_features"):
        ours, theirs = getattr(new, name), getattr(old, name)
        if ours.width and theirs.width:
            if ours.width != theirs.width:
                raise InputError(
                    f"it takes {theirs.width} {name}, and the data has {ours.width}; give the same columns"
                )
            kept[name] = theirs
    return dataclasses.replace(new, **kept)


def matched_by_name(
    old: GraphCodec,
    old_model: PPGNConfig,
    weights: dict[str, Tensor],
    new: GraphCodec,
    new_model: PPGNConfig,
    fresh: dict[str, Tensor],
) -> dict[str, Tensor]:
    """The old weights, with a column for each new input channel and a row for each new output."""
    if weights.keys() != fresh.keys() or old_model.order != new_model.order:
        return weights  # Another architecture, which loading refuses.
    if (theirs := old.source.molecules) and (ours := new.source.molecules) and theirs.hydrogens != ours.hydrogens:
        raise InputError(f"it was trained with data.hydrogens = {str(theirs.hydrogens).lower()}; set that")
    inputs = _inputs(old.encoding, old_model), _inputs(new.encoding, new_model)
    outputs = old.output_names, new.output_names
    last = str(len(old_model.head_widths) if old_model.head == "mlp" else 0)
    gain, shift = _rescaling(old, new)
    found = dict(weights)
    for name, tensor in weights.items():
        if name.startswith(INPUT_LAYERS) and tensor.ndim == 2:
            copies = tensor.shape[1] // len(inputs[0])  # An equivariant layer reads the input several times.
            found[name] = _matched(tensor.T, inputs[0] * copies, fresh[name].T, inputs[1] * copies).T
        elif name.startswith("heads.") and name.split(".")[2] == last:
            first = name.startswith("heads.0.")  # The heads are summed, so one of them takes the shift.
            scaled = tensor * gain[:, None] if tensor.ndim == 2 else tensor * gain + shift * first
            found[name] = _matched(scaled, outputs[0], fresh[name], outputs[1])
    if unknown := [name for theirs, ours in (inputs, outputs) for name in dict.fromkeys(ours) if name not in theirs]:
        note = f"train.start_from has no weights for {', '.join(unknown)}, so those start fresh"
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    return found


def _inputs(encoding: GraphEncoding, model: PPGNConfig) -> tuple[str, ...]:
    pair = *encoding.channel_names, *(f"radial basis {k} of {model.radial_basis}" for k in range(model.radial_basis))
    return pair if model.order == 2 else pair * 3 + (*pair, "the same node") * 3


def _matched(old: Tensor, old_names: Sequence[str], fresh: Tensor, names: Sequence[str]) -> Tensor:
    """`fresh`, with the rows that `old` has under the same name. A repeated name's rows are taken in order."""
    if old.shape[1:] != fresh.shape[1:] or len(fresh) != len(names):
        return old
    rows = {name: [row for row, own in zip(old, old_names, strict=True) if own == name] for name in set(names)}
    return torch.stack([rows[name].pop(0) if rows[name] else row for name, row in zip(names, fresh, strict=True)])


def _rescaling(old: GraphCodec, new: GraphCodec) -> tuple[Tensor, Tensor]:
    """For each old output, the gain and shift that keep its answers unchanged under the new target scaling."""
    gain, shift = np.ones(len(old.output_names)), np.zeros(len(old.output_names))
    for k, name in enumerate(old.output_names):
        if name in new.output_names:
            (was, old_mean), (now, mean) = (_scaling(codec, codec.output_names.index(name)) for codec in (old, new))
            if max(was / now, now / was, abs(old_mean - mean) / now) < _ANOTHER_QUANTITY:
                gain[k], shift[k] = was / now, (old_mean - mean) / now
    return torch.from_numpy(gain).float(), torch.from_numpy(shift).float()


def _scaling(codec: GraphCodec, output: int) -> tuple[float, float]:
    """An output's deviation and mean. For an additive target, the part that the network learns has the mean 0."""
    mean, per_label = codec.offsets
    return np.broadcast_to(codec.scale, mean.shape)[output], 0.0 if per_label[output].any() else mean[output]

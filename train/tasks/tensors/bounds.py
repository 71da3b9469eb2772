"""Finds which inputs are indices, and into what, by asking the module: PyTorch refuses an index that is too large."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import torch

from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.leaves import LARGEST_WHOLE, Bound, Leaf
from graphkiln.train.tasks.tensors.network import TensorModule, tensors_of

_MOST_CHANNELS = 16  # That have a bound each.
_MOST_ITEMS = 3
_NONE = Bound("", LARGEST_WHOLE + 1)


def with_bounds(network: TensorModule, items: Sequence[Arguments]) -> TensorCodec:
    codec = network.codec
    return replace(codec, inputs=tuple(_bounded(network, items, k, leaf) for k, leaf in enumerate(codec.inputs)))


def _bounded(network: TensorModule, items: Sequence[Arguments], k: int, leaf: Leaf) -> Leaf:
    arrays = [item.arrays[k] for item in items if item.arrays[k].size]
    if leaf.dtype == "bool" or any((x % 1 != 0).any() for x in arrays if not leaf.infinite) or leaf.infinite:
        return leaf
    # Items in which the sizes differ from each other tell them apart.
    shapes = {tuple(item.sizes.values()): item for item in items if item.arrays[k].size}
    tried = [shapes[sizes] for sizes in sorted(shapes, key=lambda sizes: (-len(set(sizes)), sizes))[:_MOST_ITEMS]]
    if _first_refused(network, tried[0], k, slice(None)) is None:
        return leaf
    width, bounds = leaf.spec.type.width, []
    for channel in range(width) if width <= _MOST_CHANNELS else [slice(None)]:
        ends = [_first_refused(network, item, k, channel) or _NONE.offset for item in tried]
        fitting = (Bound(axis, ends[0] - Bound(axis, 0).at(tried[0].sizes)) for axis in [*network.codec.axes, ""])
        found = [bound for bound in fitting if [bound.at(item.sizes) for item in tried] == ends]
        bounds.append(min(found, key=lambda bound: abs(bound.offset), default=_NONE))
    least = min(0, *(int(x.min()) for x in arrays))
    return replace(leaf, bounds=tuple(bounds if len(set(bounds)) > 1 else bounds[:1]), least=least)


def _first_refused(network: TensorModule, item: Arguments, k: int, channel: int | slice) -> int | None:
    """The least number above the item's own on which the module fails, if it stands all along that channel."""
    leaf, tensors = network.codec.inputs[k], tensors_of(item)
    rows = leaf.as_rows(tensors[k], item.sizes).clone()
    most = LARGEST_WHOLE if rows.is_floating_point() else min(LARGEST_WHOLE, torch.iinfo(rows.dtype).max)

    def fails(number: int) -> bool:
        rows[..., channel] = number
        try:
            network.results(
                [
                    *tensors_of(item)[:k],
                    leaf.from_rows(rows, item.sizes).contiguous().clone(),
                    *tensors_of(item)[k + 1 :],
                ],
                item.sizes,
            )
        except Exception:
            return True
        return False

    start, step = int(rows[..., channel].max()) + 1, 1
    if not fails(most):
        return None
    while not fails(min(most, start + step - 1)):
        start, step = start + step, 2 * step
    return start + bisect_left(range(start, min(most, start + step - 1)), True, key=fails)

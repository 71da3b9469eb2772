"""Finds which inputs are indices, and their bounds. It tries the module, since PyTorch refuses too large an index."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import torch

from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.leaves import LARGEST_WHOLE, Bound, Leaf
from graphkiln.train.tasks.tensors.network import TensorModule, tensors_of

_MOST_CHANNELS = 16  # Up to this many channels get a bound each. A wider input gets one for all.
_MOST_ITEMS = 3
_NONE = Bound("", LARGEST_WHOLE + 1)


def with_bounds(network: TensorModule, items: Sequence[Arguments]) -> TensorCodec:
    codec = network.codec
    return replace(codec, inputs=tuple(_bounded(network, items, k, leaf) for k, leaf in enumerate(codec.inputs)))


def _bounded(network: TensorModule, items: Sequence[Arguments], k: int, leaf: Leaf) -> Leaf:
    arrays = [item.arrays[k] for item in items if item.arrays[k].size]
    if leaf.dtype == "bool" or leaf.infinite or any((x % 1 != 0).any() for x in arrays):
        return leaf
    # Prefer items whose sizes all differ, since those show which size a bound follows.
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
    # A lower bound that varies with a size comes from x[-n]. Then -1 is the only negative index that is always valid.
    low, *others = {_first_refused(network, item, k, slice(None), -1) for item in tried}
    least = min(-1 if others else -LARGEST_WHOLE if low is None else 1 - low, *(int(x.min()) for x in arrays))
    return replace(leaf, bounds=tuple(bounds if len(set(bounds)) > 1 else bounds[:1]), least=least)


def _first_refused(network: TensorModule, item: Arguments, k: int, channel: int | slice, sign: int = 1) -> int | None:
    """The least number above the item's values at which the module fails, if `sign` times it fills that channel."""
    leaf = network.codec.inputs[k]
    rows = leaf.as_rows(tensors_of(item)[k], item.sizes).clone()
    limits = None if rows.is_floating_point() else torch.iinfo(rows.dtype)
    most = min(LARGEST_WHOLE, abs(limits.max if sign > 0 else limits.min)) if limits else LARGEST_WHOLE

    def fails(number: int) -> bool:
        rows[..., channel], tensors = sign * number, tensors_of(item)
        tensors[k] = leaf.from_rows(rows, item.sizes).contiguous().clone()
        try:
            network.results(tensors, item.sizes)
        except Exception:
            return True
        return False

    start, step = int((sign * rows[..., channel].double()).max()) + 1, 1
    if not fails(most):
        return None
    while not fails(min(most, start + step - 1)):
        start, step = start + step, 2 * step
    return start + bisect_left(range(start, min(most, start + step - 1)), True, key=fails)

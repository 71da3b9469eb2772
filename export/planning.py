"""Plans the buckets: the fixed shapes to which items are padded. They minimise the expected cost on the user's data.

A form is one layout of the network's inputs, such as PPGN's dense pairs or its colour classes. Each form has its own
buckets. After the shapes that are fitted to the data, more bridge the gaps up to the largest size, so that one more
node never costs much more.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.tensors import Dims, cover
from graphkiln.train.exporting import Shapes

# One more shape has to save this share of the total cost.
_LEAST_GAIN = 0.002
_MOST_CUTS = 24
# A batch is halved until one run of it costs no more than this, which bounds its memory.
_LARGEST_RUN = 1e11
# No bucket costs more than this many times the one below it, with the fixed cost of a call counted in both.
_STEP, _CALL_COST = 2.0, 1e7


def plan_buckets(sizes: dict[str, list[Dims]], largest: Dims, task: Shapes, shapes: int, batch: int) -> list[Bucket]:
    """Plan up to `shapes` buckets for single items in each form, and a few for batches.

    `sizes` has the items' sizes in each form. The first form's last bucket is `largest`, which holds any item. Each
    other form is planned for the items that it makes cheaper, and is left out if there are none. Unless `shapes` is 1,
    more buckets bridge the gaps.
    """
    base = next(iter(sizes))
    buckets: list[Bucket] = []
    for form, own in sizes.items():
        price = partial(task.cost, form)
        if form != base:
            own = [dims for dims, other in zip(own, sizes[base], strict=True) if price(dims) < task.cost(base, other)]
        own = [task.rounded(form, dims) for dims in own]
        singles = plan_shapes(own, price, shapes - (form == base))
        if form == base:
            singles = [dims for dims in singles if dims != largest] + [largest]
        if shapes > 1:
            singles = _bridged(task, form, singles, largest, [b for b in buckets if (b.form, b.batch) == (base, 1)])
        buckets += [Bucket(form, 1, dims, price(dims)) for dims in singles]
        for dims in plan_shapes(own, price, max(1, shapes // 4)):
            size = batch
            while size > 1 and size * price(dims) > _LARGEST_RUN:
                size //= 2
            if size > 1:
                buckets.append(Bucket(form, size, dims, price(dims)))
    return buckets


def _bridged(task: Shapes, form: str, shapes: list[Dims], largest: Dims, others: Sequence[Bucket]) -> list[Dims]:
    """Add shapes in geometric steps, wherever an item just above a shape would cost far more than one within it."""

    def within(dims: Dims, limits: Dims) -> bool:
        return all(dims[axis] <= limits[axis] for axis in limits)

    def next_size(dims: Dims) -> Dims | None:
        above = task.grown(form, dims)
        if above is None or all(above[a] == dims[a] or dims[a] == largest[a] for a in largest if not a[-1].isdigit()):
            return None
        return {axis: min(size, largest.get(axis, size)) for axis, size in above.items()}

    shapes = list(shapes)
    for dims in shapes:  # The loop also visits the shapes that it adds.
        most = _STEP * (task.cost(form, dims) + _CALL_COST) - _CALL_COST
        held = [*((shape, task.cost(form, shape)) for shape in shapes), *((b.dims, b.cost) for b in others)]
        if (above := next_size(dims)) and not any(within(above, shape) and cost <= most for shape, cost in held):
            while (further := next_size(above)) and task.cost(form, further) <= most:
                above = further
            shapes += [above] * (above not in shapes)
    return sorted(shapes, key=partial(task.cost, form))


def plan_shapes(sizes: Sequence[Dims], cost: Callable[[Dims], float], count: int) -> list[Dims]:
    """Up to `count` shapes that together hold all `sizes`, cheapest first.

    Greedy, on all dimensions together: add the shape that saves most, send every item to its cheapest
    shape, and shrink each shape to its items.
    """
    if not sizes or count < 1:
        return []
    axes = list(sizes[0])
    table = np.maximum([[dims[axis] for axis in axes] for dims in sizes], 1)
    items, weights = np.unique(table, axis=0, return_counts=True)

    @cache
    def price(shape: tuple[int, ...]) -> float:
        return cost(dict(zip(axes, shape, strict=True)))

    def hull(rows: np.ndarray) -> tuple[int, ...]:
        return tuple(rows.max(axis=0).tolist())

    def assign(shapes: list[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
        paid = np.array([np.where((items <= s).all(axis=1), price(s), np.inf) for s in shapes])
        return paid.argmin(axis=0), paid.min(axis=0)

    orders = [*items.T, np.array([price(tuple(item)) for item in items.tolist()])]
    shapes = [tuple(cover(sizes).values())]
    while len(shapes) < count:
        home, paid = assign(shapes)
        candidates = set()
        for k in range(len(shapes)):
            for key in orders:
                cuts = np.quantile(key[home == k], np.linspace(0, 1, _MOST_CUTS), method="lower")
                candidates |= {hull(items[(home == k) & (key <= cut)]) for cut in np.unique(cuts)}
        gains = {
            shape: weights @ np.where((items <= shape).all(axis=1), np.maximum(paid - price(shape), 0), 0)
            for shape in sorted(candidates)
        }
        best = max(gains, key=gains.__getitem__)
        if gains[best] < _LEAST_GAIN * (weights @ paid):
            break
        shapes.append(best)
        while True:
            home, _ = assign(shapes)
            shrunk = [hull(items[home == k]) for k in np.unique(home)]
            if shrunk == shapes:
                break
            shapes = shrunk
    return [dict(zip(axes, shape, strict=True)) for shape in sorted(shapes, key=price)]

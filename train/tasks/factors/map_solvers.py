"""Classical solvers for the MAP problems. Messages are log-odds, and each returns states (B, V)."""

from collections.abc import Callable
from functools import partial

import numpy as np

from graphkiln.train.tasks.factors.map_instances import Instances

_ITERATIONS = 100
# A factor's scope, and its messages (B, arity) from those that arrive.
Factor = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]


def max_product(instances: Instances, damping: float = 0.5) -> np.ndarray:
    """Damped, with all factors updated at once."""
    factors, belief = _factors(instances), np.diff(instances.unary)[..., 0]
    messages = [np.zeros((len(belief), len(scope))) for scope, _ in factors]
    for _ in range(_ITERATIONS):
        before = belief.copy()
        for (scope, send), old in zip(factors, messages, strict=True):
            change = (1 - damping) * (send(before[:, scope] - old) - old)
            belief[:, scope] += change
            old += change
    return (belief > 0).astype(int)


def mplp(instances: Instances) -> np.ndarray:
    """Globerson and Jaakkola's block coordinate descent on the dual: a factor shares out its max-marginals."""
    factors, belief = _factors(instances), np.diff(instances.unary)[..., 0]
    messages = [np.zeros((len(belief), len(scope))) for scope, _ in factors]
    for _ in range(_ITERATIONS):
        for (scope, send), old in zip(factors, messages, strict=True):
            arriving = belief[:, scope] - old
            belief[:, scope] = (arriving + send(arriving)) / len(scope)
            old[:] = belief[:, scope] - arriving
    return (belief > 0).astype(int)


def linear_programme(instances: Instances) -> np.ndarray:
    """The relaxation that AD3 solves, by SciPy's HiGHS, and rounded. Its unknowns are p(x_i = 1) and p(pair = 11)."""
    from scipy import optimize, sparse

    n, (parent, child) = instances.unary.shape[1], instances.pairs.T
    unit = np.eye(2 * n - 1)
    both, windows = unit[n:], unit[instances.windows()].sum(axis=1)
    rows = sparse.csr_array(
        np.vstack([both - unit[parent], both - unit[child], unit[parent] + unit[child] - both, windows])
    )
    bounds = np.column_stack([np.tile(np.repeat([0, 0, 1], n - 1), (len(instances.unary), 1)), instances.budgets])
    t = instances.pairwise - instances.pairwise[..., :1, :1]
    gains = np.diff(instances.unary)[..., 0] @ unit[:n] + t[..., 1, 0] @ unit[parent] + t[..., 0, 1] @ unit[child]
    gains += (t[..., 1, 1] - t[..., 1, 0] - t[..., 0, 1]) @ both
    # The instances are independent, so they are solved as one programme, which saves its set-up.
    found = optimize.linprog(-gains.ravel(), sparse.block_diag([rows] * len(gains)), bounds.ravel(), bounds=(0, 1))
    return (found.x.reshape(gains.shape)[:, :n] > 0.5 + 1e-9).astype(int)


def _factors(instances: Instances) -> list[Factor]:
    pairs = [(scope, partial(_pair, instances.pairwise[:, c])) for c, scope in enumerate(instances.pairs)]
    return [
        *pairs,
        *((scope, partial(_budget, instances.budgets[:, c])) for c, scope in enumerate(instances.windows())),
    ]


def _pair(table: np.ndarray, arriving: np.ndarray) -> np.ndarray:
    to_parent = np.maximum(table[:, :, 0], table[:, :, 1] + arriving[:, 1:])
    to_child = np.maximum(table[:, 0], table[:, 1] + arriving[:, :1])
    return np.column_stack([np.diff(to_parent), np.diff(to_child)])


def _budget(most: np.ndarray, arriving: np.ndarray) -> np.ndarray:
    """Taking a 1 costs the k-th best gain among the others."""
    gains, items = np.maximum(arriving, 0), np.arange(len(most))
    ranked = -np.sort(-gains, axis=1)
    kth, next_best = ranked[items, most - 1, None], ranked[items, most, None]
    return -np.where(gains >= kth, next_best, kth)

"""The FGNN paper's section 3.2 as running code: weights, set by formula, with which the layer is max-product.

All values are kept non-negative, so a ReLU passes them unchanged, and a maximum over edges that each write
their own slot, and 0 elsewhere, merges those slots (Proposition 4). With K states, arity A and degree D:

    a variable holds  [its potential (K) | the message from each of its factors (D K)]
    a factor holds    [its table (K^A)   | the message from each of its variables (A K)]

`graphkiln solve --fgnn` writes this network. It runs only in fp32, since it subtracts large numbers.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.factors.potentials import Capacity
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.fgnn.layer import EdgeKind, FactorToVariable, Message, VariableToFactor
from graphkiln.train.tasks.factors.network import real_rows, structures_of

MOST_WEIGHTS = 20_000_000


def decompose(table: np.ndarray) -> list[np.ndarray]:
    """Lemma 1: phi[p][x, z] such that table[x_1, ..., x_A] = max over z of the sum over p of phi[p][x_p, z].

    z runs over the table's entries. Each variable gets an equal share of entry z if it agrees with it.
    """
    states = np.indices(table.shape).reshape(table.ndim, -1)
    return [
        np.where(np.arange(k)[:, None] == z, table.ravel() / table.ndim, -np.inf)
        for k, z in zip(table.shape, states, strict=True)
    ]


class MaxProductNetwork(Network):
    """Corollary 7. Each run of its one layer is one flooding iteration; it returns the beliefs, less their largest."""

    amplifies_rounding = False
    refused = dict.fromkeys(
        ["fp16", "bf16", "int8"], "the constructed network subtracts large numbers, so it needs fp32"
    )

    def __init__(self, capacity: Capacity, iterations: int) -> None:
        super().__init__()
        k, a, d = capacity.states, capacity.arity, capacity.degree
        self.require_small(capacity)
        self.capacity, self.iterations = capacity, iterations
        self.to_factors = VariableToFactor([_variable_to_factor(k, a, d)])
        self.to_variables = FactorToVariable([_factor_to_variable(k, a, d, capacity.floor)])

    @staticmethod
    def require_small(capacity: Capacity) -> None:
        k, a, d = capacity.states, capacity.arity, capacity.degree
        hidden = a * k**a
        if (size := hidden * (k**a + hidden // 2) + a * d * (k**a + a * k) * (k**a + d * k + k)) > MOST_WEIGHTS:
            raise InputError(
                f"for {k} states, arity {a} and degree {d}, the construction needs over {size:,} weights, and "
                f"{hidden:,} features on each edge; it is for small models, of up to {MOST_WEIGHTS:,} weights"
            )

    def trace(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        k, a, d = self.capacity.states, self.capacity.arity, self.capacity.degree
        unary, structures = real_rows(inputs["variable_features"]), structures_of(inputs, 1)
        f, g = (torch.nn.functional.pad(x, (0, n * k)) for x, n in ((unary, d), (real_rows(inputs["features0"]), a)))
        beliefs = []
        for _ in range(self.iterations):
            [g] = self.to_factors([g], f, structures)
            f = self.to_variables([g], f, structures)
            belief = unary + f[..., k:].unflatten(-1, (d, k)).sum(-2)
            beliefs.append(belief - belief.amax(-1, keepdim=True))
        return beliefs[-1].clone(), beliefs

    def bulk_layers(self) -> list[str]:
        return []


def _variable_to_factor(k: int, a: int, d: int) -> Message:
    """M copies the table and the variable. Q(p, s) writes the belief less slot s's message to position p."""
    z, width = k**a, k**a + a * k
    m = np.delete(np.eye(width + k + d * k), np.s_[z:width], axis=0)
    q = np.zeros((a, d, width, len(m)))
    q[:, :, :z, :z] = np.eye(z)
    for p, s in itertools.product(range(a), range(d)):
        q[p, s, z + p * k : z + (p + 1) * k, z:] = np.kron(np.arange(1 + d) != 1 + s, np.eye(k))
    return _message(width, [(m, 0)], q)


def _factor_to_variable(k: int, a: int, d: int, floor: float) -> Message:
    """M finds every position's max-marginals (Propositions 3 and 6). Q(p, s) writes position p's to slot s."""
    z, width = k**a, k**a + a * k
    inputs, states = np.eye(width + k + d * k), np.indices((k,) * a).reshape(a, z)
    # A value is a row of coefficients on the last layer. For each position and state, the sums to maximise:
    groups = [
        [
            inputs[e] + sum(inputs[z + j * k + states[j, e]] for j in range(a) if j != p)
            for e in np.flatnonzero(states[p] == x)
        ]
        for p, x in itertools.product(range(a), range(k))
    ]
    layers: list[tuple[np.ndarray, np.ndarray | float]] = []
    values = _maxima([*groups, *([row] for row in inputs[width : width + k])], layers)
    marginals, unary = values[: a * k], values[a * k :]
    # Take each message's largest entry off it, or they would grow around cycles; what falls below the floor is log 0.
    values = _maxima([*(marginals[p * k : (p + 1) * k] for p in range(a)), *([row] for row in values)], layers)
    tops, marginals, unary = values[:a], values[a : a + a * k], values[a + a * k :]
    shifted = [row - tops[n // k] for n, row in enumerate(marginals)]
    layers.append((np.array([*shifted, *unary]), np.repeat([floor, 0.0], [a * k, k])))

    q = np.zeros((a, d, k + d * k, a * k + k))
    q[:, :, :k, a * k :] = np.eye(k)
    for p, s in itertools.product(range(a), range(d)):
        q[p, s, k + s * k : k + (s + 1) * k, p * k : (p + 1) * k] = np.eye(k)
    return _message(width, layers, q)


def _maxima(
    groups: Sequence[Sequence[np.ndarray]], layers: list[tuple[np.ndarray, np.ndarray | float]]
) -> list[np.ndarray]:
    """Proposition 3: add the ReLU layers that halve each group, by max(u, v) = relu(u) + relu(v - u) for u >= 0."""
    while any(len(group) > 1 for group in groups):
        rows = [group[n] - group[n - 1] if n % 2 else group[n] for group in groups for n in range(len(group))]
        layers.append((np.array(rows), 0))
        units = iter(np.eye(len(rows)))
        groups = [[sum(next(units) for _ in group[n : n + 2]) for n in range(0, len(group), 2)] for group in groups]  # type: ignore[misc]
    return [group[0] for group in groups]


@torch.no_grad()
def _message(factor_width: int, layers: Sequence[tuple[np.ndarray, np.ndarray | float]], q: np.ndarray) -> Message:
    """The ordinary module, with M's (weight, bias) layers and Q (A, D, out, hidden)."""
    (first, first_bias), *deeper = layers
    kind = EdgeKind("type", q.shape[0] * q.shape[1])
    message = Message(
        factor_width, first.shape[1] - factor_width, [len(weight) for weight, _ in layers], q.shape[2], kind
    )
    values = [
        first[:, :factor_width],
        first_bias,
        first[:, factor_width:],
        *itertools.chain(*deeper),
        q.reshape(-1, q.shape[3]),
    ]
    for parameter, value in zip(message.parameters(), values, strict=True):
        parameter.copy_(torch.as_tensor(value))
    return message

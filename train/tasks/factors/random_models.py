"""Graphical models with cycles, of many shapes and kinds, small enough to be solved exactly."""

import itertools
from collections.abc import Callable
from typing import Literal

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.model_lines import budget_table
from graphkiln.runtime.solvers.elimination import optimum

LoopySet = Literal["mix", "grids"]
Scopes = list[tuple[int, ...]]
# Each class of model is (most states, arity). Models of one class are padded together in training.
CLASSES = (2, 2), (2, 2), (2, 2), (2, 3), (2, 3), (2, 5), (3, 2), (3, 3), (4, 2), (4, 3), (7, 2)
MOST_DEGREE = 12
_LARGEST_TABLE = 2**15


def solved(name: LoopySet, rng: np.random.Generator, kind: int | None = None) -> tuple[GraphicalModel, list[int]]:
    """A model and its optimum. "grids" are 10 x 10 spin glasses; "mix" is what training draws, of one of CLASSES."""
    if name == "grids":
        scopes = _lattice(10, 10, [(0, 1), (1, 0)])
        tables = [rng.normal() * (2 * np.eye(2) - 1) for _ in scopes] + list(rng.normal(0, 0.5, (100, 2)))
        model = GraphicalModel((2,) * 100, (*scopes, *((i,) for i in range(100))), tuple(tables))
        return model, optimum(model, 2**22) or []
    states, arity = CLASSES[rng.integers(len(CLASSES)) if kind is None else kind]
    shape = _SHAPES[rng.integers(len(_SHAPES))]
    n = 120 / states * rng.uniform(0.7, 1)
    while True:  # A shape that is too dense to be solved shrinks until it is not.
        scopes = shape(max(6, int(n)), arity, rng)
        scopes, n = scopes[: 240 // arity], 0.8 * n
        if np.bincount([i for scope in scopes for i in scope]).max() <= MOST_DEGREE:
            model = _with_tables(scopes, states, rng)
            if best := optimum(model, _LARGEST_TABLE):
                return model, best


def unsolved(variables: int, states: int, arity: int, rng: np.random.Generator) -> GraphicalModel:
    """A model of the mix, with about so many variables at most."""
    states, arity = rng.choice([(k, a) for k, a in CLASSES if k <= max(2, states) and a <= max(2, arity)]).tolist()
    n = int(rng.integers(6, max(6, min(variables, 120 // states)) + 1))
    return _with_tables(_SHAPES[rng.integers(len(_SHAPES))](n, arity, rng), states, rng)


def _lattice(rows: int, columns: int, offsets: list[tuple[int, int]], *, joined: bool = False) -> Scopes:
    """Each cell with each of its neighbours at those offsets, or with all of them at once."""
    scopes: Scopes = []
    for r, c in itertools.product(range(rows), range(columns)):
        near = [(r + a) * columns + c + b for a, b in offsets if r + a < rows and 0 <= c + b < columns]
        scopes += [(r * columns + c, *near)] * bool(near) if joined else [(r * columns + c, j) for j in near]
    return scopes


def _grid(n: int, arity: int, rng: np.random.Generator) -> Scopes:
    offsets = [(0, 1), (1, 0), (1, 1), (1, -1)][: arity - 1 if arity > 2 else rng.choice([2, 2, 3, 4])]
    return _lattice(rows := int(n**0.5), n // rows, offsets, joined=arity > 2)


def _scattered(n: int, arity: int, rng: np.random.Generator) -> Scopes:
    count = int(n * rng.uniform(1.2, 3) / (arity - 1)) + 1
    return [tuple(rng.permutation(n)[: rng.integers(max(2, arity - 1), arity + 1)].tolist()) for _ in range(count)]


def _nearby(n: int, arity: int, rng: np.random.Generator) -> Scopes:
    """Points in the plane, each with some of its nearest, as superpixels or residues are."""
    points = rng.random((n, 2))
    nearest = np.linalg.norm(points[:, None] - points, axis=2).argsort(axis=1)[:, 1 : arity + rng.integers(1, 4)]
    each = nearest.shape[1] if arity == 2 else 1
    groups = ((i, *rng.permutation(near)[: arity - 1].tolist()) for i, near in enumerate(nearest) for _ in range(each))
    return sorted({tuple(sorted(group)) for group in groups})


def _ancestral(n: int, arity: int, rng: np.random.Generator) -> Scopes:
    """Each variable with some earlier ones, as in a Bayesian network; a few of those become hubs."""
    reach, scopes = int(rng.integers(4, 16)), []
    for i in range(1, n):
        for _ in range(2 if arity == 2 else 1):
            scopes.append((*rng.permutation(np.arange(max(0, i - reach), i))[: arity - 1].tolist(), i))
    return scopes


_SHAPES: list[Callable[[int, int, np.random.Generator], Scopes]] = [_grid, _scattered, _nearby, _ancestral]


def _with_tables(scopes: Scopes, most: int, rng: np.random.Generator) -> GraphicalModel:
    """Fill the scopes with one or two kinds of table, at varying strengths. One hidden assignment stays possible."""
    n = 1 + max(map(max, scopes))
    states = rng.integers(2 if rng.random() < 0.3 else most, most + 1, n)
    hidden, kinds = rng.integers(states), rng.choice(7, 2 if rng.random() < 0.4 else 1)
    variety, peak, zeros, tables = rng.uniform(0, 1), rng.uniform(0.2, 1.5), rng.uniform(0.1, 0.5), []
    for scope in scopes:
        shape, spared = tuple(states[list(scope)]), tuple(hidden[list(scope)])
        alike = (np.ptp(np.indices(shape), axis=0) == 0) * 2.0
        match kinds[rng.integers(len(kinds))]:
            case 0:
                table = rng.normal(size=shape)
            case 1:  # Smoothing, as in segmentation.
                table = alike * rng.random()
            case 2:  # A spin glass.
                table = alike * rng.normal()
            case 3:  # A conditional distribution.
                table = np.log(rng.dirichlet(np.full(shape[-1], peak), shape[:-1]) + 1e-6) / 2
            case 4:
                table = np.where(rng.random(shape) < zeros, -np.inf, rng.normal(size=shape))
            case 5:  # Colouring, or a budget.
                table = np.where(alike > 0, -np.inf, 0.0)
                if len(set(shape)) == 1 and (most == 2 or len(shape) > 2):
                    table = budget_table(len(shape), shape[0], max(1, int(np.count_nonzero(spared))))
                    table = table + 0.5 * (np.indices(shape) > 0).sum(axis=0)
            case _:  # A soft clause.
                table = np.zeros(shape)
                table[tuple(rng.integers(shape))] = -3
        table[spared] = table[spared] if table[spared] > -np.inf else 0
        tables.append(table * rng.lognormal(0, variety))
    field = np.exp(rng.uniform(np.log(0.1), np.log(2)))
    unary = [rng.normal(0, field, k) for k in states]
    return GraphicalModel(tuple(states.tolist()), (*scopes, *((i,) for i in range(n))), (*tables, *unary))

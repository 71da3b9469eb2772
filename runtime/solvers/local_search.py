"""From one assignment to a better one nearby."""

import time
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.solvers.elimination import eliminate, plan
from graphkiln.runtime.solvers.entries import end_to_end, entries_of

_LARGEST_TABLE = 2**14
_REGIONS = 32, 128, 512, 2048  # The numbers of variables that one move may change.


def polish(model: GraphicalModel, assignment: Sequence[int]) -> list[int]:
    """Change one variable at a time, for as long as that gains: iterated conditional modes (Besag, 1986)."""
    best, entries = list(assignment), entries_of(model.cardinalities, model.scopes)
    around, factors_of = entries.around(end_to_end(model), best), entries.factors_of
    doubtful = set(np.flatnonzero(around.max(axis=1) > around[np.arange(len(best)), best]).tolist())
    waiting = OrderedDict.fromkeys(range(len(best)) if doubtful else ())
    while waiting:
        if (i := waiting.popitem(last=False)[0]) not in doubtful:
            continue
        values = np.zeros(model.cardinalities[i])
        for c in factors_of[i]:
            values += model.tables[c][tuple([slice(None) if j == i else best[j] for j in model.scopes[c]])]
        if values[state := int(values.argmax())] > values[best[i]] + 1e-12 * abs(values[best[i]]):
            best[i] = state
            waiting |= (neighbours := {j: None for c in factors_of[i] for j in model.scopes[c] if j != i})
            doubtful.update(neighbours)
    return best


def improve(model: GraphicalModel, assignment: Sequence[int], patience: int, deadline: float) -> list[int]:
    """Solve one region after another exactly, with the rest held as it is.

    In half of the moves a variable may only keep its state or take one other, as in alpha-expansion, so that the
    exact part is wider. It ends when each variable has been tried about `patience` times since the last gain.
    """
    best, states, rng = list(assignment), model.cardinalities, np.random.default_rng(0)
    factors_of, tried = entries_of(states, model.scopes).factors_of, 0
    while tried < patience * len(best) and time.monotonic() < deadline:
        size, region = rng.choice(_REGIONS), [int(rng.integers(len(best)))]
        inside, touched = set(region), dict[int, None]()
        for i in region:
            touched |= dict.fromkeys(factors_of[i])
            if len(region) < size:
                region += (new := {j for c in factors_of[i] for j in model.scopes[c]} - inside)
                inside |= new
        other = rng.integers(max(states[i] for i in region)) if rng.random() < 0.5 else None
        choices = {
            i: np.arange(states[i]) if other is None else np.unique([best[i], other % states[i]]) for i in region
        }
        part, now = _within(model, list(touched), choices, best), [int((c < best[i]).sum()) for i, c in choices.items()]
        new_states = eliminate(part, plan(part, _LARGEST_TABLE, rng).order, now)
        tried = 0 if part.log_value(new_states) > part.log_value(now) + 1e-9 else tried + len(region)
        for (i, own), state in zip(choices.items(), new_states, strict=True):
            best[i] = int(own[state])
    return best


def _within(
    model: GraphicalModel, factors: list[int], choices: dict[int, np.ndarray], assignment: list[int]
) -> GraphicalModel:
    """The model of those factors over the variables and states in `choices`. Other variables keep their assignment."""
    position, scopes, tables = {i: k for k, (i, own) in enumerate(choices.items()) if len(own) > 1}, [], []
    for c in factors:
        if free := [i for i in model.scopes[c] if i in position]:
            table = model.tables[c][tuple(slice(None) if i in position else assignment[i] for i in model.scopes[c])]
            for p, i in enumerate(free):
                table = table if len(choices[i]) == table.shape[p] else table.take(choices[i], p)
            scopes.append(tuple(position[i] for i in free))
            tables.append(table)
    return GraphicalModel(tuple(map(len, choices.values())), tuple(scopes), tuple(tables))

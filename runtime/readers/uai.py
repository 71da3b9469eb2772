"""The UAI format for graphical models, and its evidence files. Line breaks carry no meaning in either.

A model is MARKOV or BAYES; the number of variables; their cardinalities; the number of factors; each factor's
arity and variables; and each factor's table size and entries, with the last variable changing fastest.
In toulbar2's .LG files the entries are natural logarithms.
"""

import math
import warnings
from dataclasses import replace
from itertools import accumulate, chain, islice, takewhile
from pathlib import Path

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.text.bulk import Bulk
from graphkiln.runtime.readers.text.files import File, only_file
from graphkiln.runtime.readers.text.numbers import Numbers, rows
from graphkiln.runtime.readers.text.tables import Row

_KINDS = ("markov", "bayes")
_ROUNDING = 0.02  # How far a sum of probabilities may be from 1: three times 0.33 is meant as 1.
_MOST_ARITY = 30
_AT_ONCE = 1 << 16  # Numbers.


def read_uai(path: Path) -> GraphicalModel:
    file = only_file(path, (".uai", ".lg"))
    lines = ((number, line.partition("#")[0]) for number, line in file.lines())
    if (first := next((line for line in lines if _is_kind(line[1].split(None, 2))), None)) is None:
        raise InputError(f"{file} has no line that starts with MARKOV or BAYES; give a model in UAI format")
    kind, *rest = first[1].split(None, 1)
    stream = Bulk(file, chain([(first[0], "".join(rest))], lines))

    [variables] = _integers(stream, 1, "the number of variables", 1, limits.VARIABLES)
    states = _integers(stream, variables, "the cardinalities", 1, limits.TABLE_ENTRIES)
    [factors] = _integers(stream, 1, "the number of factors", 0, limits.FACTORS)
    arities, members, sizes = _scopes(stream, factors, np.array(states))
    entries, listed = _tables(stream, sizes, logarithms=file.key.suffix == ".lg"), iter(members.tolist())
    numbers = stream.one_by_one()
    # With no factors, more numbers mean a wrong count.
    (numbers.pass_over_the_rest if factors else numbers.finish)("the last table")

    scopes = [tuple(islice(listed, arity)) for arity in arities.tolist()]
    places = zip(scopes, (sizes + 1).cumsum().tolist(), sizes.tolist(), strict=True)
    tables = [entries[end - size : end].reshape([states[i] for i in scope]) for scope, end, size in places]
    if kind.lower() == "bayes":
        _check_probabilities(file, scopes, tables)
    return GraphicalModel(tuple(states), tuple(scopes), tuple(tables))


def _are_whole(values: np.ndarray, low: int, high: int) -> np.ndarray:
    return np.asarray((low <= values) & (values <= high) & (values == values.round()))


def _integers(stream: Bulk, count: int, what: str, low: int, high: int) -> list[int]:
    if not _are_whole(values := stream.ahead(count), low, high).all():
        stream.one_by_one().integers(count, what, low, high)
    stream.skip(count)
    return list(map(int, values))


def _scopes(stream: Bulk, factors: int, states: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each factor's arity; their variables, end to end; and each table's size."""
    variables, most = len(states), min(len(states), _MOST_ARITY)
    parts, done, size, slots = [[np.zeros(0, int)] * 3], 0, 0.0, variables
    while True:
        with located(stream.file):
            entries = max(int(size), int(states.max()) * slots)
            limits.check_limit("the number of table entries so far", entries, limits.TABLE_ENTRIES)
        if done == factors:
            return tuple(map(np.concatenate, zip(*parts, strict=True)))
        values = stream.ahead(_AT_ONCE + most)
        steps, starts = np.where(_are_whole(values, 0, most), values + 1, 1).astype(int).tolist(), [0]
        while starts[-1] < _AT_ONCE and len(starts) <= factors - done:
            starts.append(starts[-1] + steps[starts[-1]])
        heads, arities = np.array(starts[:-1]), np.diff(starts) - 1
        members, owners = np.delete(values[: starts[-1]], heads), np.repeat(np.arange(len(heads)), arities)
        known = _are_whole(members, 0, variables - 1)
        keys = np.sort(owners[known] * variables + members[known].astype(int))
        wrong = [*np.flatnonzero(values[heads] != arities), *owners[~known], *keys[1:][np.diff(keys) == 0] // variables]
        if wrong:
            numbers, c = stream.one_by_one(heads[min(wrong)]), done + min(wrong)
            [arity] = numbers.integers(1, f"the arity of factor {c}", 0, most)
            numbers.integers(arity, f"the scope of factor {c}", 0, variables - 1, distinct=True)
        np.multiply.at(sizes := np.ones(len(heads)), owners, states[members.astype(int)].astype(float))
        parts.append([arities, members.astype(int), sizes.clip(max=limits.TABLE_ENTRIES).astype(int)])
        done, size, slots = done + len(heads), size + sizes.sum(), slots + len(members)
        stream.skip(starts[-1])


def _tables(stream: Bulk, sizes: np.ndarray, *, logarithms: bool) -> np.ndarray:
    """The logarithms, end to end, with one number to spare before each table."""
    heads, low = (sizes + 1).cumsum() - sizes - 1, -math.inf if logarithms else 0
    entries = np.empty(sizes.sum() + len(sizes))
    for start in range(0, len(entries), _AT_ONCE):
        entries[start : start + _AT_ONCE] = values = stream.ahead(min(_AT_ONCE, len(entries) - start))
        right, own = (low <= values) & (values < math.inf), slice(*heads.searchsorted([start, start + _AT_ONCE]))
        right[heads[own] - start] = entries[heads[own]] == sizes[own]
        if not right.all():
            numbers, place = stream.one_by_one(int(right.argmin())), start + right.argmin()
            if heads[c := heads.searchsorted(place, "right") - 1] == place:
                numbers.integers(1, f"the table size of factor {c}", sizes[c], sizes[c])
            numbers.reals(1, f"the table of factor {c}{' (for logarithms, name the file .LG)' * (not logarithms)}", low)
        stream.skip(len(values))
    with np.errstate(divide="ignore"):
        return entries if logarithms else np.log(entries, out=entries)


def _check_probabilities(file: File, scopes: list[tuple[int, ...]], tables: list[np.ndarray]) -> None:
    """A scope's last variable is the child. Where its states do not sum to 1, the axes may be in another order."""
    with np.errstate(over="ignore"):
        sums = {c: np.exp(table).sum(axis=-1).ravel() for c, table in enumerate(tables) if table.ndim}
        off = [c for c, own in sums.items() if (np.abs(own - 1) > _ROUNDING).any()]
        turned = (np.exp(tables[c]).reshape(tables[c].shape[-1], -1).sum(axis=0) for c in off)
        if off and all((np.abs(own - 1) <= _ROUNDING).all() for own in turned):
            raise InputError(
                f"{file}: the table of factor {off[0]} sums to 1 only if its child changes slowest. In a BAYES file "
                "the child comes last in its scope, and changes fastest; reorder the entries, or write MARKOV to use "
                "them as they are"
            )
    if off:
        c, others = off[0], f", as in {len(off) - 1} more" * (len(off) > 1)
        warnings.warn(
            f"{file}: a row of the table of factor {c}, for variable {scopes[c][-1]}, sums to "
            f"{sums[c][np.abs(sums[c] - 1).argmax()]:.4g} and not to 1{others}. The tables are used as they are; "
            "in a BAYES file the child comes last in its scope, and changes fastest",
            GraphkilnWarning,
            stacklevel=2,
        )


def _is_kind(fields: list[str]) -> bool:
    """Whether the line starts a model. A title may start with MARKOV or BAYES too, but other words follow there."""
    return bool(fields) and fields[0].lower() in _KINDS and (len(fields) == 1 or fields[1].isdecimal())


def read_evidence(path: Path, model: GraphicalModel) -> dict[int, int]:
    """A count and that many `variable state` pairs. Older files put the number of samples, 1, on a line above."""
    file = only_file(path, (".evid",))
    found = islice(rows(file), 2 * len(model.cardinalities) + 3)  # Any more lie after the end of one sample.
    lines = [replace(row, fields=list(takewhile(lambda f: f[:1] != "#", row.fields))) for row in found]
    stream, evidence = Numbers(file, lines), dict[int, int]()
    if _counts_samples(lines := [row for row in lines if row.fields]):
        stream.integers(1, "the number of samples", 1, 1)
    for _ in range(stream.integers(1, "the number of observed variables", 0, len(model.cardinalities))[0]):
        [i] = stream.integers(1, "an observed variable", 0, len(model.cardinalities) - 1)
        [state] = stream.integers(1, f"the state of variable {i}", 0, model.cardinalities[i] - 1)
        if evidence.setdefault(i, state) != state:
            raise InputError(f"{file} gives variable {i} the states {evidence[i]} and {state}; keep one")
    stream.pass_over_the_rest("the last observation")
    return evidence


def _counts_samples(lines: list[Row]) -> bool:
    """Whether the first number is that of the samples. The right reading ends with the file, or else with a line."""
    if not lines:
        return False
    ends, [count] = list(accumulate(len(row.fields) for row in lines)), lines[0].reals(0, 1)
    alone = ends[0] == 1 and len(lines) > 1
    if alone and 1 < count < len(lines) and all(map(_is_sample, lines[1 : int(count) + 1])) and ends[-1] > len(lines):
        raise lines[0].error(f"the file holds {count:g} samples; write one, as a count and that many pairs")
    readings = {False: 1 + 2 * count} | ({True: 2 + 2 * lines[1].reals(0, 1)[0]} if alone and count == 1 else {})
    fitting = [old for old, end in readings.items() if end == ends[-1]]
    if len(fitting := fitting or [old for old, end in readings.items() if end in ends]) != 1:
        raise lines[0].error(
            f"{ends[-1] - 1} numbers follow; write one sample, as a count and that many `variable state` pairs"
        )
    return fitting[0]


def _is_sample(row: Row) -> bool:
    return row.reals(0, 1) == [(len(row.fields) - 1) / 2]

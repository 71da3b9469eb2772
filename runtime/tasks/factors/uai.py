"""The UAI format for graphical models, and its evidence files. Line breaks carry no meaning in either.

A model is MARKOV or BAYES; the number of variables; their cardinalities; the number of factors; each factor's
arity and variables; and each factor's table size and entries, with the last variable changing fastest.
In toulbar2's .LG files the entries are natural logarithms.
"""

import math
import warnings
from dataclasses import replace
from itertools import accumulate, chain, dropwhile, islice, takewhile
from pathlib import Path

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.tasks.factors.model import GraphicalModel
from graphkiln.runtime.tasks.factors.uai_size import MOST_ARITY, table_entries
from graphkiln.runtime.text.files import File, only_file
from graphkiln.runtime.text.numbers import Numbers, rows
from graphkiln.runtime.text.tables import Row

_KINDS = ("markov", "bayes")
_ROUNDING = 0.02  # Of a sum of probabilities: 0.33 three times is meant as 1.


def read_uai(path: Path) -> GraphicalModel:
    file = only_file(path, (".uai", ".lg"))
    found = (Row(file, number, line.partition("#")[0].split()) for number, line in file.lines())
    lines = dropwhile(lambda row: not _is_kind(row.fields), found)
    first = next(lines, None)
    if first is None:
        raise InputError(f"{file} has no line that starts with MARKOV or BAYES; give a model in UAI format")
    if file.repeatable:
        _check_entries(file, table_entries(chain([" ".join(first.fields[1:])], file.blocks(first.number))))
    stream = Numbers(file, [Row(file, first.number, first.fields[1:])], lines)

    [variables] = stream.integers(1, "the number of variables", 1, limits.VARIABLES)
    cardinalities = stream.integers(variables, "the cardinalities", 1, limits.TABLE_ENTRIES)
    [factors] = stream.integers(1, "the number of factors", 0, limits.FACTORS)
    scopes, shapes, widest = [], [], max(cardinalities)
    size, padded = 0, widest * variables
    for c in range(factors):
        if max(size, padded) > limits.TABLE_ENTRIES:
            break
        [arity] = stream.integers(1, f"the arity of factor {c}", 0, min(variables, MOST_ARITY))
        scopes.append(tuple(stream.integers(arity, f"the scope of factor {c}", 0, variables - 1, distinct=True)))
        shapes.append([cardinalities[i] for i in scopes[-1]])
        size, padded = size + math.prod(shapes[-1]), padded + widest * arity
    _check_entries(file, max(size, padded))
    tables = []
    for c, shape in enumerate(shapes):
        stream.integers(1, f"the table size of factor {c}", math.prod(shape), math.prod(shape))
        if file.key.suffix == ".lg":
            tables.append(np.reshape(stream.reals(math.prod(shape), f"the table of factor {c}", -math.inf), shape))
            continue
        entries = stream.reals(math.prod(shape), f"the table of factor {c} (for logarithms, name the file .LG)", 0)
        with np.errstate(divide="ignore"):
            tables.append(np.log(entries).reshape(shape))
    (stream.pass_over_the_rest if tables else stream.finish)("the last table")  # Without any, a count was misread.
    if first.fields[0].lower() == "bayes":
        _check_probabilities(file, scopes, tables)
    return GraphicalModel(tuple(cardinalities), tuple(scopes), tuple(tables))


def _check_entries(file: File, entries: int) -> None:
    with located(file):
        limits.check_limit("the number of table entries so far", entries, limits.TABLE_ENTRIES)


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
    """A title may start with the same word, but no number follows it there."""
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

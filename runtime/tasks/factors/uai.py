"""The UAI format for graphical models, and its evidence files. Line breaks carry no meaning in either.

A model is MARKOV or BAYES; the number of variables; their cardinalities; the number of factors; each factor's
arity and variables; and each factor's table size and entries, with the last variable changing fastest.
"""

import math
from itertools import dropwhile, takewhile
from pathlib import Path

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.tasks.factors.model import GraphicalModel
from graphkiln.runtime.text.files import only_file
from graphkiln.runtime.text.numbers import Numbers, Row, rows

_KINDS = ("markov", "bayes")
_MOST_ARITY = 30


def read_uai(path: Path) -> GraphicalModel:
    file = only_file(path, (".uai",))
    found = (Row(file, number, line.partition("#")[0].split()) for number, line in file.lines())
    lines = dropwhile(lambda row: not _is_kind(row.fields), found)
    first = next(lines, None)
    if first is None:
        raise InputError(f"{file} has no line that starts with MARKOV or BAYES; give a model in UAI format")
    stream = Numbers(file, [Row(file, first.number, first.fields[1:])], lines)

    [variables] = stream.integers(1, "the number of variables", 1, limits.VARIABLES)
    cardinalities = stream.integers(variables, "the cardinalities", 1, limits.TABLE_ENTRIES)
    [factors] = stream.integers(1, "the number of factors", 0, limits.FACTORS)
    scopes = []
    for c in range(factors):
        [arity] = stream.integers(1, f"the arity of factor {c}", 0, min(variables, _MOST_ARITY))
        scopes.append(tuple(stream.integers(arity, f"the scope of factor {c}", 0, variables - 1, distinct=True)))
    shapes = [[cardinalities[i] for i in scope] for scope in scopes]
    with located(file):
        padded = max(cardinalities) * (variables + sum(map(len, scopes)))
        limits.check_limit(
            "the number of table entries", max(padded, sum(map(math.prod, shapes))), limits.TABLE_ENTRIES
        )
    tables = []
    for c, shape in enumerate(shapes):
        stream.integers(1, f"the table size of factor {c}", math.prod(shape), math.prod(shape))
        entries = stream.reals(math.prod(shape), f"the table of factor {c} (potentials, not logarithms)", 0)
        with np.errstate(divide="ignore"):
            tables.append(np.log(entries).reshape(shape))
    stream.finish("the last table")
    return GraphicalModel(tuple(cardinalities), tuple(scopes), tuple(tables))


def _is_kind(fields: list[str]) -> bool:
    """A title may start with the same word, but no number follows it there."""
    return bool(fields) and fields[0].lower() in _KINDS and (len(fields) == 1 or fields[1].isdecimal())


def read_evidence(path: Path, model: GraphicalModel) -> dict[int, int]:
    """A count and that many `variable state` pairs. Older files put the number of samples, 1, on a line above."""
    file = only_file(path, (".evid",))
    lines = [Row(file, row.number, list(takewhile(lambda f: f[:1] != "#", row.fields))) for row in rows(file)]
    stream, evidence = Numbers(file, lines), dict[int, int]()
    size = sum(len(row.fields) for row in lines)
    if size and lines[0].reals(0, 1) != [(size - 1) / 2]:
        if lines[0].fields != ["1"]:
            raise lines[0].error(
                f"{size - 1} numbers follow; write one sample, as a count and that many `variable state` pairs"
            )
        stream.integers(1, "the number of samples", 1, 1)
    for _ in range(stream.integers(1, "the number of observed variables", 0, len(model.cardinalities))[0]):
        [i] = stream.integers(1, "an observed variable", 0, len(model.cardinalities) - 1)
        [state] = stream.integers(1, f"the state of variable {i}", 0, model.cardinalities[i] - 1)
        if evidence.setdefault(i, state) != state:
            raise InputError(f"{file} gives variable {i} the states {evidence[i]} and {state}; keep one")
    stream.finish("the last observation")
    return evidence

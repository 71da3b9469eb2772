"""A quick count of a UAI file's table entries. The reader would take a minute to reach it over millions of factors."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from graphkiln.runtime import limits

MOST_ARITY = 30
_DIGITS = b"0123456789"


def table_entries(texts: Iterable[str]) -> int:
    """From the text after MARKOV or BAYES, in pieces that split no number or comment.

    The count ends at the limit, or before a piece with a fault, which is left for the reader to name.
    """
    blocks, held = _leading_integers(texts), np.zeros(0, np.int64)
    while not len(held) or len(held) - 2 < held[0]:
        if (block := next(blocks, None)) is None or (held[:1] > limits.VARIABLES).any():
            return 0
        held = np.concatenate([held, block])
    variables = int(held[0])
    states, left, held = held[1 : variables + 1], int(held[variables + 1]), held[variables + 2 :]
    if not variables or left > limits.FACTORS or not 1 <= states.min() <= states.max() <= limits.TABLE_ENTRIES:
        return 0
    size, members, widest = 0.0, variables, int(states.max())
    for block in chain([held[:0]], blocks):
        held = np.concatenate([held, block])
        starts = _starts(held, left)
        starts, whole, held = starts[:-1], held[: starts[-1]], held[starts[-1] :]
        if not _are_scopes(whole[starts], np.delete(whole, starts), variables):
            break
        sizes = states.take(whole, mode="clip").astype(float)
        sizes[starts] = 1
        size += np.multiply.reduceat(sizes, starts).sum()
        left, members = left - len(starts), members + len(whole) - len(starts)
        if not left or len(held) > MOST_ARITY or max(size, widest * members) > limits.TABLE_ENTRIES:
            break
    return max(int(size), widest * members)


def _starts(numbers: np.ndarray, most: int) -> np.ndarray:
    """Where each whole scope starts, with its arity; and where the last ends."""
    step = min(int(numbers[0]), MOST_ARITY) + 1 if len(numbers) else 1
    if (numbers[::step] == step - 1).all():  # Large models have long runs of one arity.
        return np.arange(0, len(numbers) + 1, step)[: most + 1]
    view, at, starts = numbers.data, 0, [0]
    with suppress(IndexError):
        for _ in range(most):
            starts.append(at := at + view[at] + 1)
    return np.array(starts[:-1] if at > len(view) else starts)


def _are_scopes(arities: np.ndarray, members: np.ndarray, variables: int) -> bool:
    """If the number of factors is too high, a table is read as a scope, and mostly repeats a variable."""
    if (arities > MOST_ARITY).any() or (members >= variables).any():
        return False
    return bool(np.diff(np.sort(np.repeat(np.arange(len(arities)) * variables, arities) + members)).all())


def _leading_integers(texts: Iterable[str]) -> Iterator[np.ndarray]:
    """The numbers up to the first that is not plain digits, less `#` comments."""
    for block in texts:
        text = re.sub("#.*", "", block).encode("ascii", "replace")
        if others := text.translate(None, _DIGITS + b" \t\n"):
            text = text[: text.index(others[0])].rstrip(_DIGITS)
        if text and not text.isspace():  # NumPy reads a blank as one number.
            yield np.fromstring(text, np.int64, sep=" ")
        if others:
            return

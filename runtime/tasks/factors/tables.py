"""The padded tables by which FGNN passes messages without a scatter."""

from collections.abc import Sequence

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.tasks.tensors import Tensors


def factor_tables(scopes: Sequence[Sequence[int]], variables: int, arity: int = 1) -> Tensors:
    """The tables of one factor type, where `scopes[c]` lists the variables of factor c in order.

    members (factors, arity):          each factor's variables; `arity` is the least width.
    incidence (variables, degree, 2):  each variable's factors, and its position in each.
    Both are padded with zeros, and each has a mask.
    """
    sizes = np.array([len(scope) for scope in scopes], np.int64)
    variable = np.array([i for scope in scopes for i in scope], np.int64)
    factor, position = np.repeat(np.arange(len(scopes)), sizes), _count_up(sizes)
    limits.check_limit("the factor table's size", len(scopes) * int(sizes.max(initial=arity)), limits.TABLE_ENTRIES)
    members = np.zeros((len(scopes), sizes.max(initial=arity)), np.int32)
    member_mask = np.zeros(members.shape)
    members[factor, position], member_mask[factor, position] = variable, 1

    degrees, order = np.bincount(variable, minlength=variables), np.argsort(variable, kind="stable")
    limits.check_limit("the variable table's size", variables * int(degrees.max(initial=1)), limits.TABLE_ENTRIES)
    incidence = np.zeros((variables, degrees.max(initial=1), 2), np.int32)
    incidence_mask = np.zeros(incidence.shape[:2])
    slot = variable[order], _count_up(degrees)
    incidence[slot], incidence_mask[slot] = np.column_stack([factor, position])[order], 1
    return {
        "members": members,
        "member_mask": member_mask,
        "incidence": incidence,
        "incidence_mask": incidence_mask,
    }


def _count_up(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)

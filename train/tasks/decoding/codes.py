"""Random codes, and a code's tables as the decoder takes them."""

import numpy as np
from torch import Tensor

from graphkiln.runtime.items.code import Code
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.train.data.batches import structure_inputs


def random_code(rng: np.random.Generator, bit_degrees: np.ndarray, checks: int) -> Code:
    """Each bit joins the emptiest checks, preferring those that close no cycle of length four."""
    scopes: list[list[int]] = [[] for _ in range(checks)]
    load, linked = np.zeros(checks), np.zeros((checks, checks), bool)
    for bit, degree in enumerate(bit_degrees):
        chosen: list[int] = []
        for _ in range(min(degree, checks)):
            rank = load + 0.5 * linked[chosen].any(axis=0) + 0.4 * rng.random(checks)
            rank[chosen] = np.inf
            chosen.append(int(rank.argmin()))
        load[chosen] += 1
        linked[np.ix_(chosen, chosen)] = True
        for check in chosen:
            scopes[check].append(bit)
    return Code(len(bit_degrees), tuple(tuple(scope) for scope in scopes if scope))


def seeded_code(bits: int = 96) -> Code:
    """A regular (3, 6) code, for when no other is given."""
    return random_code(np.random.default_rng(0), np.full(bits, 3), bits // 2)


def varied_code(rng: np.random.Generator, longest: int = 96) -> Code:
    """From sparse and regular to dense and uneven, of rate 1/2 to 5/6. Half have at most 96 bits in any case."""
    bits = int(rng.integers(48, 1 + (longest if longest > 96 and rng.random() < 0.5 else 96)))
    checks = max(12, round(bits * rng.choice([1 / 2, 1 / 2, 1 / 3, 1 / 4, 1 / 6])))
    degrees = [[3], [4], [3, 5], [2, 2, 3, 3, 6], [2, 3, 4, 4], [1, 3, 5, 7, 9, 11]][rng.integers(6)]
    return random_code(rng, rng.choice(degrees, bits), checks)


def code_inputs(code: Code) -> dict[str, Tensor]:
    """The tables, and the degrees on a log scale."""
    tables = factor_tables(code.checks, code.bits)
    tables["bit_degree"], tables["check_degree"] = code.scaled_degrees
    return structure_inputs(tables)

"""Power-sum multi-symmetric polynomials: the PPGN paper's encoding of a multiset of vectors (section 4)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any


def power_sums(rows: Sequence[Sequence[Any]], degree: int | None = None) -> dict[tuple[int, ...], Any]:
    """Equation 5: p_alpha(X) = sum over i of x_i^alpha, for each multi-index with |alpha| <= `degree`.

    The degree is by default the number of rows. By Proposition 1 the result is then equal for two matrices
    exactly if their rows are equal as multisets. Whole numbers and fractions are summed exactly.
    """
    degree = len(rows) if degree is None else degree
    indices = (alpha for alpha in itertools.product(range(degree + 1), repeat=len(rows[0])) if sum(alpha) <= degree)
    return {alpha: sum(math.prod(x**a for x, a in zip(row, alpha, strict=True)) for row in rows) for alpha in indices}

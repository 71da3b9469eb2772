"""Modules that nobody wrote with padding in mind give their unpadded answers on every backend."""

import pytest
from random_modules import RandomModule, check_everywhere, example

from support import LONG


@pytest.mark.parametrize("seed", range(200 if LONG else 10))
def test_a_random_module(seed):
    check_everywhere(RandomModule(seed), [example(n) for n in (3, 4, 8)], [example(n, seed=1) for n in (6, 3, 9)])

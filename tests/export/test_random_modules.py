"""Modules that nobody wrote with padding in mind give their unpadded answers on every backend."""

import pytest
from random_modules import RandomModule, check_everywhere, example

from graphkiln.export.tensors import open_tensors
from graphkiln.train.original import Original
from programs import on_the_cpu
from stock import assert_close
from support import LONG


@pytest.mark.parametrize("seed", range(200 if LONG else 10))
def test_a_random_module(seed):
    check_everywhere(RandomModule(seed), [example(n) for n in (3, 4, 8)], [example(n, seed=1) for n in (6, 3, 9)])


@pytest.mark.slow
@pytest.mark.kernels
def test_on_each_instruction_set(kernels):
    for seed in range(10, 16):
        checkpoint, _, program = open_tensors(RandomModule(seed), [example(n) for n in (2, 4, 8)])
        codec, items = checkpoint.task.codec, [example(n, seed=1) for n in (2, 6, 9)]
        found = on_the_cpu(program, codec, kernels, threads=2)([codec.encode(codec.accept(item)) for item in items])
        assert_close(found, list(map(Original(checkpoint), items)), 5e-5)

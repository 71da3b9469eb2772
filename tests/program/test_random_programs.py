"""Every pass and every backend against the NumPy interpreter, on programs that no network would give."""

import json
from functools import partial

import numpy as np
import pytest

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.functions import FUNCTIONS
from graphkiln.runtime.program.interpreter import interpret
from graphkiln.runtime.program.passes import choose_precisions, fuse, simplify, tidied
from graphkiln.runtime.program.passes.colours import Colours, on_colours
from graphkiln.runtime.program.passes.expand import expand_attention
from graphkiln.runtime.program.passes.join import join_inputs, join_layers, join_pools
from graphkiln.runtime.program.passes.split import split_inputs, split_outputs
from graphkiln.runtime.program.stored import dump_program, load_program
from graphkiln.runtime.tasks.tensors import dims_of
from programs import TASKS, by_the_interpreter, in_onnx, on_the_cpu, on_the_gpu_kernels, random_program
from stock import assert_close
from support import LONG

SEEDS = range(1200 if LONG else 120)
ON_GRAPHS = [seed for seed in SEEDS if seed % len(TASKS) < 4]


def stored_and_read(program):
    described, arrays = dump_program(program, {})
    return load_program(json.loads(json.dumps(described)), arrays)


PASSES = {
    "simplify": simplify,
    "precisions": choose_precisions,
    "fuse": lambda program: fuse(simplify(program)),
    "join layers": lambda program: join_layers(tidied(program)),
    "join layers, padded": lambda program: join_layers(tidied(program), 16),
    "join pools": lambda program: join_pools(tidied(program)),
    "join inputs": lambda program: join_inputs(tidied(program), lambda layer: layer.bulk),
    "split inputs": lambda program: split_inputs(tidied(program)),
    "split outputs": lambda program: split_outputs(tidied(program)),
    "expand attention": expand_attention,
    "store": stored_and_read,
}


def either(seed):
    """As it was drawn, which no exporter would store, or tidied; and its answers as it was drawn."""
    program, codec, items = random_program(seed)
    expected = by_the_interpreter(program, codec, items)
    return tidied(program) if seed // len(TASKS) % 2 else program, codec, items, expected


def test_the_programs_have_every_operator_and_give_every_pass_work():
    programs = [random_program(seed)[0] for seed in SEEDS[:120]]
    ops = [op for program in programs for op in program.ops]
    assert {type(op) for op in ops} | {o.Outputs} == {
        kind for kind in o.Op.__subclasses__() if kind.__module__ == o.__name__
    }
    assert {op.function for op in ops if isinstance(op, o.Pointwise)} == set(FUNCTIONS)
    for rewrite in (join_layers, join_pools, partial(join_inputs, kind=lambda layer: layer.bulk)):
        assert sum(rewrite(program).output is not program.output for program in map(tidied, programs)) >= 10


@pytest.mark.parametrize("seed", SEEDS)
def test_each_pass_keeps_the_answers(seed):
    program, codec, items = random_program(seed)
    expected = by_the_interpreter(program, codec, items)
    for rewrite in PASSES.values():
        assert_close(by_the_interpreter(rewrite(program), codec, items), expected, 2e-6)


def colour_tables(index, rounds):
    """2-FWL by its definition, with no hashing; and the unordered pairs as round -1."""
    n, found = len(index), {}
    pairs = [(i, j) for i in range(n) for j in range(n)]
    for t in (-1, *range(1, rounds + 1)):
        keys = [
            (index[i, j], *sorted(zip(index[i], index[:, j], strict=True))) if t > 0 else (min(i, j), max(i, j))
            for i, j in pairs
        ]
        first = np.array([keys.index(key) for key in sorted(set(keys))])
        classes, (i, j) = np.array(list(map(sorted(set(keys)).index, keys))).reshape(n, n), np.divmod(first, n)
        own = {"class": classes, "pair": first, "row": i, "column": j, "parent": index[i, j], "graph": 0 * i}
        own |= {"transposed": classes[j, i], "size": np.bincount(classes.ravel())[:, None] * np.c_[i == j, i != j]}
        own |= {"first": n * i[:, None] + np.arange(n), "second": n * np.arange(n) + j[:, None]}
        found |= {f"{name}{t}": table for name, table in own.items()}
        index = classes if t > 0 else index
    return found


@pytest.mark.parametrize("seed", ON_GRAPHS)
def test_colour_classes_keep_the_answers(seed):
    program, codec, items, expected = either(seed)
    for most in (0, 1, 9):
        classed, found = on_colours(program, most), []
        rounds = max([0, *(op.round for op in classed.ops if isinstance(op, Colours))])
        for item in items:
            tables = colour_tables(item["index0"], rounds)
            sizes = {f"rows{t}": len(tables[f"pair{t}"]) for t in range(1, rounds + 1)}
            sizes |= dims_of(codec.program_inputs, item) | {"unordered": len(tables["pair-1"])}
            found.append(interpret(classed, item | tables, sizes)[classed.output])
        assert_close(found, expected, 2e-6)


@pytest.mark.kernels
def test_native_cpu(kernels):
    for seed in SEEDS:
        program, codec, items, expected = either(seed)
        print(seed)
        assert_close(on_the_cpu(program, codec, kernels, threads=1 + seed % 5 // 4)(items), expected)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_native_cudas_kernels(seed):
    program, codec, items, expected = either(seed)
    for count in (len(items), 1):
        assert_close(on_the_gpu_kernels(program, codec, items[:count]), expected[:count])


@pytest.mark.slow
def test_onnx():
    """What the writer declines is traced from the module instead."""
    written = []
    for seed in SEEDS:
        program, codec, items, expected = either(seed)
        for form in codec.forms:
            print(seed, form)
            for count in (len(items), 1):
                written.append(found := in_onnx(program, codec, form, items[:count]))
                if found:
                    assert_close(found, expected[:count])
    assert written.count(None) < 0.15 * len(written)

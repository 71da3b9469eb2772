"""The program in a bundle: what `inspect` prints, and that a damaged one never reaches a kernel."""

import contextlib
import json
import re

import numpy as np
import pytest
import safetensors.numpy

from graphkiln.runtime import InputError, load
from graphkiln.runtime.program.stored import dump_program, load_program
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.store.bundle import PROGRAM, PROGRAM_ARRAYS, open_bundle
from programs import by_the_interpreter, on_the_cpu, random_program
from stock import assert_close
from support import FORMATS, LONG, edit_manifest


def test_inspect_prints_an_operator_a_line_with_its_type_and_its_submodule(cli, graph_bundle):
    lines = [re.split(" {2,}", line) for line in cli("inspect", graph_bundle, "--program").out.splitlines()]
    assert lines[3:8] == [  # The paper's m4([X, m1(X) m2(X)]).
        ["v4 = linear(v3, relu)", "nodes x nodes: 48", "blocks.0.m1.0"],
        ["v5 = linear(v3, relu)", "nodes x nodes: 48", "blocks.0.m2.0"],
        ["v6 = product(v4, v5)", "nodes x nodes: 48", "blocks.0"],
        ["v7 = linear(v3)", "nodes x nodes: 48", "blocks.0.m4_input"],
        ["v8 = linear(v6, bulk, addends=v7)", "nodes x nodes: 48", "blocks.0.m4_product"],
    ]


def damaged(rng, described, arrays):
    """One field or one array is changed, mostly to something that could be right."""
    entry = described["operators"][rng.integers(len(described["operators"]))]
    key = rng.choice([key for key in entry if key != "place"])
    if isinstance(name := entry[key], str) and name in arrays and rng.random() < 0.9:
        x = arrays[name]
        spoilt = np.where(np.arange(x.size).reshape(x.shape) == 0, rng.choice([-1, 5, 999]), x).astype(x.dtype)
        choices = [x[:-1], x[..., 1:], x.T, x[None], x.astype(np.float64), x.astype(np.int32), spoilt, spoilt]
        arrays[name] = np.ascontiguousarray(choices[rng.integers(len(choices))])
        return
    while isinstance(entry[key], list | dict) and entry[key] and rng.random() < 0.8:
        entry = entry[key]
        key = rng.choice(list(entry)) if isinstance(entry, dict) else rng.integers(len(entry))
    others = [each[key] for each in described["operators"] if key in each] or [entry[key]]
    choices = [*[others[rng.integers(len(others))]] * 8, -1, 0, 1, 2, 2**40, None, "", "nodes", [], [0, 0], 0.5, True]
    entry[key] = json.loads(json.dumps(choices[rng.integers(len(choices))]))


@pytest.mark.slow
@pytest.mark.kernels
def test_a_damaged_program_is_refused_or_is_another_program_that_the_kernels_run_rightly():
    refused, compared = [], []
    for seed in range(3000 if LONG else 250):
        (program, codec, items), rng = random_program(seed), np.random.default_rng(seed)
        inputs = {name: spec.type for name, spec in codec.program_inputs.items()}
        text, sound = dump_program(program, {})
        text = json.loads(json.dumps(text))
        for _ in range(10):
            damaged(rng, described := json.loads(json.dumps(text)), arrays := dict(sound))
            try:
                (other := load_program(described, arrays)).require_of(inputs, codec.output.types)
            except InputError:
                refused.append(True)
                continue
            refused.append(False)
            with contextlib.suppress(Declined):
                found, expected = on_the_cpu(other, codec)(items[:2]), by_the_interpreter(other, codec, items[:2])
                if all((np.abs(x) < 100).all() for x in expected):  # It may now divide by 0.
                    assert_close(found, expected, 1e-3)
                    compared.append(described != text)
    assert 0.4 < np.mean(refused) < 0.9
    assert sum(compared) > 50


def shorter_bias(described, arrays):
    arrays["short"] = np.zeros(1, np.float32)
    next(entry for entry in described["operators"] if entry["operator"] == "Linear")["bias"] = "short"


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (shorter_bias, r"operator \d+: weights of the shape"),
        (lambda described, _: described["operators"].reverse(), "an operator that does not come before it"),
        (lambda described, _: described["operators"][0].update(operator="Attention"), "unknown operator 'Attention'"),
        (lambda described, _: described["operators"][0].update(tensor="mask"), "an input that there is not"),
        (lambda described, _: described.update(output=described["blocks"][0]), "and the task needs item: "),
    ],
)
def test_a_bundle_with_a_damaged_program_says_so(copy, change, message):
    folder = copy(FORMATS / "3/ppgn.kiln")
    described, arrays = json.loads((folder / PROGRAM).read_text()), safetensors.numpy.load_file(folder / PROGRAM_ARRAYS)
    change(described, arrays)
    (folder / PROGRAM).write_text(json.dumps(described))
    with pytest.raises(InputError, match=r"operators\.json"):  # By its hash.
        open_bundle(folder)
    safetensors.numpy.save_file(arrays, folder / PROGRAM_ARRAYS)
    edit_manifest(folder)
    with pytest.raises(InputError, match=message):
        load(folder, "native-cpu")

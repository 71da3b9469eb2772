import math
import os
import threading

import numpy as np
import pytest

from graphkiln.runtime import InputError, limits
from graphkiln.runtime.readers import uai
from graphkiln.runtime.readers.text import bulk


@pytest.mark.parametrize("seed", range(50))
def test_a_model_is_read_wherever_its_lines_and_blocks_end(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(bulk, "_BLOCK", rng.integers(40))
    monkeypatch.setattr(uai, "_AT_ONCE", int(rng.integers(1, 20)))
    states = rng.integers(1, 5, rng.integers(1, 5))
    scopes = [tuple(rng.permutation(len(states))[: rng.integers(len(states) + 1)]) for _ in range(rng.integers(1, 12))]
    tables = [rng.choice([0, 1, 0.5, 2e-9], states[list(scope)]) for scope in scopes]
    numbers = [len(states), *states, len(scopes), *(x for scope in scopes for x in (len(scope), *scope))]
    numbers += [x for table in tables for x in (np.size(table), *np.ravel(table))]
    gaps = rng.choice([" ", "  ", "\t", "\n", " # 9 9\n", "\n\n"], len(numbers))

    def read(numbers):
        (tmp_path / "m.uai").write_text("MARKOV" + "".join(f"{gap}{x}" for gap, x in zip(gaps, numbers, strict=False)))
        return uai.read_uai(tmp_path / "m.uai")

    model = read(numbers)
    assert (model.cardinalities, model.scopes) == (tuple(states), tuple(scopes))
    for ours, theirs in zip(model.tables, tables, strict=True):
        np.testing.assert_allclose(np.exp(ours), theirs, rtol=1e-12)
    k = rng.integers(1, len(numbers))
    for wrong, found in ((-1, "found -1"), ("x", "expected a finite number"), ("inf", "expected a finite number")):
        with pytest.raises(InputError, match=f"line {1 + ''.join(gaps[: k + 1]).count(chr(10))}: {found}"):
            read([*numbers[:k], wrong, *numbers[k + 1 :]])
    with pytest.raises(InputError, match="is it cut off"):
        read(numbers[:k])


@pytest.mark.parametrize(
    "text, message",
    [
        ("MARKOV 2 6000 6000 3 2 0 1 2 0 7 2 0 1", "found 7 in the scope of factor 1"),
        ("MARKOV 2 6000 6000 3 2 0 1 2 0 1.5 2 0 1", "found 1.5 in the scope of factor 1"),
        ("MARKOV 2 6000 6000 3 2 0 1 99999999999999999999 0 1", "in the arity of factor 1"),
        ("MARKOV 2 10 10 2 1 0 10 1 1 1 1 1 1 1 1 1 1", "found 10 in the arity of factor 1"),
        ("MARKOV 3 400 2 2 1 3 0 0 0", "lists 0 twice"),
        ("MARKOV 2 6000 0 3 2 0 1 2 0 1", "found 0 in the cardinalities"),
        ("MARKOV 2 6000.0 6000 2 2 0 1 2 0 1 x", "table entries so far is 72,000,000"),
    ],
)
def test_a_fault_in_the_scopes_is_named(tmp_path, text, message):
    (tmp_path / "m.uai").write_text(text)
    with pytest.raises(InputError, match=message):
        uai.read_uai(tmp_path / "m.uai")


@pytest.mark.slow
def test_millions_of_small_factors_are_refused_before_any_table_is_read(tmp_path):
    factors = limits.TABLE_ENTRIES // 16 + 1
    (tmp_path / "m.uai").write_text(f"A title\nMARKOV # kind\n2\n4 4\n{factors}\n" + "2 0 1\n" * factors)
    with pytest.raises(InputError, match="table entries so far is 50,000,016"):
        uai.read_uai(tmp_path / "m.uai")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "m.uai")
    text = "MARKOV\n1\n2\n9000\n" + "1 0\n" * 9000 + "2 1 3\n" * 9000
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    assert uai.read_uai(pipe).log_value([1]) == pytest.approx(9000 * math.log(3))

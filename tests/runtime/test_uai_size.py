import math
import os
import threading

import numpy as np
import pytest

from graphkiln.runtime import InputError, limits
from graphkiln.runtime.tasks.factors import uai
from graphkiln.runtime.tasks.factors.uai_size import table_entries


@pytest.mark.parametrize("seed", range(50))
def test_the_count_is_that_of_the_plain_sums_wherever_the_text_is_cut(seed):
    rng = np.random.default_rng(seed)
    states = rng.integers(1, 6, rng.integers(1, 7))
    scopes = [rng.permutation(len(states))[: rng.integers(len(states) + 1)] for _ in range(rng.integers(12))]
    sizes = [math.prod(states[scope]) for scope in scopes]
    numbers = [len(states), *states, len(scopes), *(x for scope in scopes for x in (len(scope), *scope))]
    numbers += [x for size in sizes for x in (size, *rng.choice(["0", "1", "0.5"], size))]
    text = "".join(f"{x}{rng.choice([' ', '  ', chr(9), chr(10), ' # 9 9' + chr(10), '|', ' | |'])}" for x in numbers)
    padded = states.max() * (len(states) + sum(map(len, scopes)))
    assert table_entries(text.split("|")) == max(sum(sizes), padded)


@pytest.mark.parametrize(
    "text, message",
    [
        ("MARKOV 2 6000 6000 3 2 0 1 2 0 7 2 0 1", "found 7 in the scope of factor 1"),
        ("MARKOV 2 6000 6000 3 2 0 1 2 0 1.5 2 0 1", "found 1.5 in the scope of factor 1"),
        ("MARKOV 2 6000 6000 3 2 0 1 99999999999999999999 0 1", "in the arity of factor 1"),
        ("MARKOV 2 10 10 2 1 0 10 1 1 1 1 1 1 1 1 1 1", "found 10 in the arity of factor 1"),
        ("MARKOV 3 400 2 2 1 3 0 0 0", "lists 0 twice"),
        ("MARKOV 2 6000 0 3 2 0 1 2 0 1", "found 0 in the cardinalities"),
        ("MARKOV 2 6000.0 6000 3 2 0 1 2 0 1 x", "table entries so far is 72,000,000"),
    ],
)
def test_what_it_cannot_count_is_left_to_the_reader(tmp_path, text, message):
    (tmp_path / "m.uai").write_text(text)
    with pytest.raises(InputError, match=message):
        uai.read_uai(tmp_path / "m.uai")


def test_millions_of_small_factors_are_refused_before_any_is_read(tmp_path, monkeypatch):
    factors = limits.TABLE_ENTRIES // 16 + 1
    (tmp_path / "m.uai").write_text(f"A title\nMARKOV # kind\n2\n4 4\n{factors}\n" + "2 0 1\n" * factors)
    monkeypatch.delattr(uai, "Numbers")
    with pytest.raises(InputError, match="table entries so far is 50,000,016"):
        uai.read_uai(tmp_path / "m.uai")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "m.uai")
    text = "MARKOV\n1\n2\n9000\n" + "1 0\n" * 9000 + "2 1 3\n" * 9000
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    assert uai.read_uai(pipe).log_value([1]) == pytest.approx(9000 * math.log(3))

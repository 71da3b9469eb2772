"""Each step of `solve` beyond max-product, against brute force or a planted solution."""

import itertools
import math
import os
import sys

import numpy as np
import pytest

from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.uai import read_evidence, read_uai
from graphkiln.runtime.solvers import solver
from graphkiln.runtime.solvers.constraints import Decimation, Repair
from graphkiln.runtime.solvers.elimination import eliminate, optimum, plan
from graphkiln.runtime.solvers.local_search import improve
from graphkiln.runtime.solvers.max_product import propagate
from graphkiln.runtime.solvers.toulbar import branch_and_bound
from support import best_by_brute_force, random_model, real_data, uai_text


def colouring(pairs, colours):
    n = 1 + max(map(max, pairs))
    return GraphicalModel((colours,) * n, tuple(pairs), (np.where(np.eye(colours), -np.inf, 0),) * len(pairs))


def planted_colouring(n, edges, seed=0):
    pairs = np.random.default_rng(seed).integers(n, size=(3 * edges, 2)).tolist()
    return colouring([(i, j) for i, j in pairs if i % 3 != j % 3][:edges], 3)


def spin_glass(n, seed=0):
    rng, pairs = np.random.default_rng(seed), tuple(itertools.combinations(range(n), 2))
    return GraphicalModel((2,) * n, pairs, tuple(rng.normal(size=(len(pairs), 2, 2))))


def loopy(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, cycles=6, zeros=0.15 * (seed % 3), ties=seed % 2, least_states=1 + (seed % 5 > 0))
    return model, {int(i): int(rng.integers(model.cardinalities[i])) for i in rng.integers(0, 5, seed % 4 // 2)}


@pytest.fixture
def without_elimination(monkeypatch):
    monkeypatch.setattr(solver, "_LARGEST_TABLE", 1)


@pytest.mark.parametrize("largest", [2**23, pytest.param(1, marks=pytest.mark.slow)])
def test_with_cycles_it_finds_the_optimum_or_proves_that_nothing_is_possible(monkeypatch, largest):
    monkeypatch.setattr(solver, "_LARGEST_TABLE", largest)
    outcomes = set()
    for model, evidence in map(loopy, range(24)):
        best, found = best_by_brute_force(model, evidence)[0], solver.solve(model, evidence, iterations=2)
        assert all(found.assignment[i] == state for i, state in evidence.items())
        assert (found.log_value, found.unsatisfiable) == (
            (pytest.approx(best), False) if best > -np.inf else (None, True)
        )
        bound = sum(table.max() for table in model.observing(evidence).tables)
        provable = largest > 1 or propagate(model, evidence).exact or best == bound
        assert found.optimal == (best > -np.inf and provable)
        outcomes.add(found.unsatisfiable)
    assert outcomes == {True, False}


def test_a_plan_that_leaves_variables_out_is_exact_in_the_others():
    model, start = spin_glass(9), [0, 1] * 4 + [0]
    order = plan(model, 16, np.random.default_rng(0)).order
    held = {i: start[i] for i in range(9) if i not in order}
    assert (len(order), optimum(model, 16)) == (4, None)
    assert tuple(eliminate(model, order, start)) == best_by_brute_force(model, held)[1]


def test_backtracking_is_complete_across_restarts():
    clique = list(itertools.combinations(range(6), 2))
    for colours in (5, 6):
        search = Decimation(model := colouring(clique, colours), [np.zeros(colours)] * 6)
        found = next(filter(None, map(search.run, [1, 2, 4, 10_000])), None)
        assert (search.impossible, found and model.log_value(found)) == ((True, None) if colours == 5 else (False, 0))


def test_repair_alone_colours_a_large_graph():
    model = planted_colouring(600, 1200)
    assert model.log_value(Repair(model, [0] * 600).run(10**6)) == 0


@pytest.mark.slow
def test_a_colouring_that_max_product_cannot_find_is_found(cli, tmp_path):
    model = planted_colouring(150, 400)
    assert (model.log_value(propagate(model, {}, iterations=3).assignment), optimum(model, 2**23)) == (-np.inf, None)
    (tmp_path / "m.uai").write_text(uai_text(model))
    found = cli("solve", tmp_path / "m.uai", "--iterations", 3, "--json").json
    assert found["log_value"] == model.log_value(found["assignment"]) == 0


def test_improvement_reaches_the_optimum_of_a_model_too_dense_for_one_move():
    model = spin_glass(18)
    assert model.log_value(improve(model, [0] * 18, 24, math.inf)) == pytest.approx(
        model.log_value(optimum(model, 2**18))
    )


def test_when_time_runs_out_nothing_is_claimed():
    found = solver.solve(colouring(list(itertools.combinations(range(16), 2)), 15), {}, seconds=0.2)
    assert (len(found.assignment), found.log_value, found.optimal, found.unsatisfiable) == (16, None, False, False)


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_a_time_limit_must_be_positive(cli, tmp_path, seconds):
    (tmp_path / "m.uai").write_text(uai_text(spin_glass(3)))
    result = cli("solve", tmp_path / "m.uai", f"--time-limit={seconds}")
    assert (result.status, "--time-limit" in result.err) == (2, True)


def test_exact_without_its_extra_says_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytoulbar2", None)
    (tmp_path / "m.uai").write_text(uai_text(spin_glass(3)))
    result = cli("solve", tmp_path / "m.uai", "--exact")
    assert (result.status, "graphkiln[exact]" in result.err) == (3, True)


@pytest.mark.slow
def test_toulbar2_proves_what_brute_force_finds():
    pytest.importorskip("pytoulbar2")
    for model, evidence in [*map(loopy, range(5)), (colouring(list(itertools.combinations(range(4), 2)), 3), {})]:
        given = model.observing(evidence)
        found, completed = branch_and_bound(given, [0] * len(model.cardinalities), 600)
        assert (given.log_value(found), completed) == (pytest.approx(best_by_brute_force(model, evidence)[0]), True)


@pytest.mark.slow
def test_toulbar2_proves_a_pedigree_with_its_zeros_and_evidence():
    pytest.importorskip("pytoulbar2")
    model = read_uai(real_data("uai/pedigree1.uai"))
    given = model.observing(read_evidence(real_data("uai/pedigree1.uai.evid"), model))
    found, completed = branch_and_bound(given, [0] * len(model.cardinalities), 600)
    assert (given.log_value(found), completed) == (pytest.approx(-107.930754), True)


@pytest.mark.slow
def test_exact_claims_the_optimum_only_if_toulbar2_finishes(without_elimination):
    pytest.importorskip("pytoulbar2")
    small, large = (
        solver.solve(spin_glass(n), {}, iterations=1, exact=True, seconds=s) for n, s in ((12, 600), (90, 3))
    )
    assert (small.log_value, small.optimal) == (pytest.approx(best_by_brute_force(spin_glass(12), {})[0]), True)
    assert (large.log_value > 0, large.optimal) == (True, False)


def test_if_toulbar2_crashes_the_assignment_in_hand_is_kept(tmp_path, monkeypatch):
    (tmp_path / "pytoulbar2.py").write_text("raise SystemExit('out of memory')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with pytest.warns(GraphkilnWarning, match="out of memory"):
        assert branch_and_bound(spin_glass(4), [0, 1, 0, 1], 600) == ([0, 1, 0, 1], False)

import json

import numpy as np
import pytest

from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.solvers.max_product import Messages, propagate
from graphkiln.runtime.solvers.solver import solve
from support import best_by_brute_force, plain_max_product, random_model, real_data

UAI = "MARKOV\n3\n2 3 2\n3\n2 1 0\n1 2\n0\n\n6\n 1 2\n 3 4\n 0 9\n2\n 0.5 0.25\n1\n 2\n"


@pytest.mark.parametrize("seed", range(60))
def test_it_is_exact_on_forests_with_zeros_ties_and_evidence(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, zeros=0.3 * (seed % 2), ties=seed % 3 > 0)
    evidence = {int(i): int(rng.integers(model.cardinalities[i])) for i in rng.integers(0, 5, seed % 3)}
    best, _ = best_by_brute_force(model, evidence)
    found = solve(model, evidence)
    assert all(found.assignment[i] == state for i, state in evidence.items())
    assert (found.log_value, found.optimal) == ((pytest.approx(best), True) if best > -np.inf else (None, False))


@pytest.mark.parametrize("seed", range(10))
def test_with_cycles_it_floods_as_the_plain_loop_does_and_is_not_called_exact(seed):
    model = random_model(np.random.default_rng(seed), cycles=4, zeros=0.1 * (seed % 2), least_states=2)
    messages = Messages(*model.reduced({}))
    for expected in plain_max_product(model, 4):
        messages.flood(0)
        for ours, theirs in zip(messages.beliefs(), expected, strict=True):
            if np.isfinite(theirs.max()):
                np.testing.assert_allclose(ours[: len(theirs)] - ours.max(), theirs - theirs.max(), atol=1e-9)
    assert not propagate(model, {}).exact


def test_evidence_that_cuts_the_only_cycle_makes_the_result_exact():
    differ = np.array([[0.0, 1], [1, 0]])
    triangle = GraphicalModel((2, 2, 2), ((0, 1), (1, 2), (0, 2)), (differ,) * 3)
    cut = propagate(triangle, {0: 1})
    assert (propagate(triangle, {}).exact, cut.exact, triangle.log_value(cut.assignment)) == (False, True, 2)


@pytest.mark.parametrize(
    "text", [UAI, "\ufeffMarkov model of 2020\r\n" + UAI.lower().replace("\n", "\r\n"), " ".join(UAI.split())]
)
@pytest.mark.parametrize(
    ("evidence", "assignment", "value"),
    [("0", [1, 2, 0], 9), ("1 0 0", [0, 1, 0], 3), ("1\n1 0 0 # x\n", [0, 1, 0], 3)],
)
def test_the_last_variable_of_a_table_changes_fastest(cli, tmp_path, text, evidence, assignment, value):
    (tmp_path / "m.uai").write_bytes(text.encode())
    (tmp_path / "m.evid").write_text(evidence)
    found = cli("solve", tmp_path / "m.uai", "--evidence", tmp_path / "m.evid", "--json").json
    assert (found["assignment"], found["log_value"]) == (assignment, pytest.approx(np.log(value)))


def test_impossible_evidence_gives_a_full_assignment_and_null(cli, tmp_path):
    (tmp_path / "m.uai").write_text(UAI)
    (tmp_path / "m.evid").write_text("2 0 0 1 2")
    result = cli("solve", tmp_path / "m.uai", "--evidence", tmp_path / "m.evid", "--json")
    assert (result.status, result.json["assignment"], result.json["log_value"], result.json["optimal"]) == (
        0,
        [0, 2, 0],
        None,
        False,
    )


@pytest.mark.parametrize(
    ("text", "evidence", "message"),
    [
        ("", "0", "MARKOV or BAYES"),
        (UAI.replace("0 9", "0 -9"), "0", "line 12: found -9 in the table of factor 0"),
        (UAI.replace("\n6\n", "\n4\n"), "0", "where 6 is allowed"),
        (UAI.replace("2 1 0", "2 1 1"), "0", "lists 1 twice"),
        (UAI[:-3], "0", "ends before the table of factor 2"),
        (UAI.rstrip() + " 0", "0", "follows the last table"),
        ("MARKOV 2 9999999 9999999 1 2 0 1", "0", "limit"),
        (UAI.replace("0 9", "0 9e-400"), "0", "would be read as 0"),
        (UAI, "1 1\n2 0\n", "a count and that many"),
        (UAI, "1 1 3", "the state of variable 1"),
        (UAI, "2 1 0 1 1", "the states 0 and 1"),
    ],
)
def test_a_malformed_model_or_evidence_exits_2(cli, tmp_path, text, evidence, message):
    (tmp_path / "m.uai").write_text(text)
    (tmp_path / "m.evid").write_text(evidence)
    result = cli("solve", tmp_path / "m.uai", "--evidence", tmp_path / "m.evid")
    assert result.status == 2
    assert message in result.err


def test_lines_after_the_declared_end_are_passed_over_with_a_warning(cli, tmp_path):
    (tmp_path / "m.uai").write_text("MARKOV\n2\n2 2\n1\n2 0 1\n4\n1 2 9 4\n\n2\n0.5 0.5\n")
    (tmp_path / "m.evid").write_text("1 1 0\n7\n")
    result = cli("solve", tmp_path / "m.uai", "--evidence", tmp_path / "m.evid")
    assert (result.out.splitlines()[0], result.err.count("passing over")) == ("1 0", 2)


@pytest.mark.slow
def test_every_real_model_gets_its_known_optimum(cli):
    from graphkiln.runtime.readers.uai import read_uai

    known = json.loads(real_data("uai/map_solutions.json").read_text())
    assert len(known) == 11
    for name, optimum in known.items():
        file, evidence = real_data(f"uai/{name}"), real_data(f"uai/{name}.evid")
        if optimum.get("assignment"):
            assert read_uai(file).log_value(optimum["assignment"]) == pytest.approx(optimum["log_value"], abs=1e-5)
        found = cli("solve", file, *(["--evidence", evidence] * evidence.exists()), "--time-limit", 600, "--json").json
        assert found["log_value"] == pytest.approx(optimum["log_value"], abs=1e-3), name
        assert found["optimal"] == (name not in ("GeomSurf-7-gm256.uai", "pedigree9.uai"))

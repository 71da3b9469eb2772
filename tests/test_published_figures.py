"""The shipped checkpoints still score what the manual says."""

import pytest

from support import LONG, ROOT, real_data

# The percentage of variables that agree with the exact MAP, and that of answers that break a budget.
MAP = {"d1": (97.68, 6), "d2": (97.00, 9), "d3": (98.30, 6), "d4": (99.95, 0)}
MAP_INSTANCES = 10_000
# The position error in millimetres, at frames 10 and 25.
MOTION = {
    "basketball": (53.9, 103.3),
    "jumping": (114.3, 195.9),
    "running": (25.1, 40.4),
    "soccer": (49.5, 111.6),
    "walking": (18.2, 29.0),
    "mean": (52.2, 96.1),
}
MOTION_ANGLES = 0.91, 1.18
MOTION_ON_ALL_WINDOWS = 43.9, 79.7


def test_these_are_the_manuals_figures():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    cells = [f"{agreement:.2f} ({broken})" for agreement, broken in MAP.values()]
    cells += ["{:.1f}, {:.1f}".format(*errors) for errors in (*MOTION.values(), MOTION_ON_ALL_WINDOWS)] + [
        "{:.2f}, {:.2f}".format(*MOTION_ANGLES)
    ]
    assert [cell for cell in cells if f"| {cell} |" not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", MAP)
def test_the_papers_map_solver_agrees_with_the_exact_map_as_published(cli, name):
    """In full, to the printed digit. On the first part of the same instances, within three standard errors more."""
    count = MAP_INSTANCES if LONG else 1000
    settings = f"--set=sets={name}", f"--set=instances={count}", "--set=baselines=false"
    [score] = cli("evaluate", ROOT / "artifacts/map-paper", *settings, "--json").json["scores"]
    found, (agreement, broken) = score["metrics"], MAP[name]
    spread = 3 * (1 - count / MAP_INSTANCES) ** 0.5
    assert 100 * found["standard_error"] < 0.1 * (MAP_INSTANCES / count) ** 0.5
    assert 100 * found["agreement"] == pytest.approx(agreement, abs=0.01 + spread * 100 * found["standard_error"])
    assert 100 * found["breaks_a_budget"] == pytest.approx(
        broken, abs=0.5 + spread * (broken * (100 - broken) / count) ** 0.5
    )


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 10])
def test_the_map_network_is_exact_on_the_papers_problems_and_on_trees(cli, scale):
    settings = "sets=d1,d2,d3,d4,trees,chains", f"instances={500 if LONG else 25}", f"scale={scale}", "baselines=false"
    scores = cli("evaluate", ROOT / "artifacts/map", *(f"--set={each}" for each in settings), "--json").json["scores"]
    assert [(s["metrics"]["agreement"], s["metrics"]["breaks_a_budget"]) for s in scores] == [(1, 0)] * 6


@pytest.mark.slow
def test_the_motion_network_errs_as_published_on_all_windows(cli):
    data = real_data("motion/cmu_mocap")
    [*_, mean, _] = cli("evaluate", ROOT / "artifacts/motion", "--data", data, "--set=windows=all", "--json").json[
        "scores"
    ]
    found = mean["metrics"]["position_10"], mean["metrics"]["position_25"]
    assert (mean["items"], found) == (1723, pytest.approx(MOTION_ON_ALL_WINDOWS, abs=0.051))


@pytest.mark.slow
def test_the_motion_network_errs_as_published(cli):
    scores = cli("evaluate", ROOT / "artifacts/motion", "--data", real_data("motion/cmu_mocap"), "--json").json[
        "scores"
    ]
    found = {score["condition"]["action"]: score["metrics"] for score in scores if score["method"] == "model"}
    assert set(found) == set(MOTION)
    for action, published in MOTION.items():
        assert (found[action]["position_10"], found[action]["position_25"]) == pytest.approx(published, abs=0.051), (
            action
        )
    assert (found["mean"]["angle_10"], found["mean"]["angle_25"]) == pytest.approx(MOTION_ANGLES, abs=0.0051)

"""`python -m figures.training_step DATA`: a training step on colour classes beside a dense one.

Both forms take the same batches in turn, forwards, backwards and through Adam, with the paper's network 1.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from graphkiln.train.loop.optimisers import make_optimisers
from graphkiln.train.loop.state import Progress, State
from graphkiln.train.loop.updates import Eager
from graphkiln.train.recipe import load_recipe
from graphkiln.train.task import task_class


def seconds_per_step(data: Path, steps: int) -> dict[str, float]:
    runs = {}
    for form in ("dense", "colour"):
        recipe = load_recipe("paper-classification", {"form": form, "limit": 5 * steps})
        experiment = task_class(recipe.task).prepare(recipe.model, recipe.data, recipe.train, data)
        network = experiment.task.network()
        state = State(network, make_optimisers(network, recipe.train), Progress({}))
        updates = Eager(experiment.task, experiment.batches, state, recipe.train)
        runs[form] = updates, list(experiment.batches.epoch(np.random.default_rng(0)))
    seconds: dict[str, list[float]] = {form: [] for form in runs}
    for step in [0, *range(len(runs["dense"][1]))]:  # The first one warms up.
        for form, (updates, batches) in runs.items():
            started = time.perf_counter()
            updates.step(batches[step])
            seconds[form].append(time.perf_counter() - started)
    return {form: float(np.mean(times[1:])) for form, times in seconds.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data set of graphs to classify")
    parser.add_argument("--steps", type=int, default=20, help="how many steps to time")
    arguments = parser.parse_args()
    dense, colour = seconds_per_step(arguments.data, arguments.steps).values()
    print(f"dense {1000 * dense:.0f} ms, colour classes {1000 * colour:.0f} ms a step: {dense / colour:.2f} times")

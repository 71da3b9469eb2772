import itertools

import numpy as np
import pytest

from graphkiln.train.recipe import load_recipe
from graphkiln.train.tasks.factors import map_solvers
from graphkiln.train.tasks.factors.map_inference import MapTask
from graphkiln.train.tasks.factors.map_instances import Instances, draw, exact_map

STATES = np.array(list(itertools.product((0, 1), repeat=12)))


def shortened(name, seed=0):
    while len((whole := draw(name, 20, np.random.default_rng(seed))).parents) < 11:
        seed += 1
    return Instances(whole.parents[:11], whole.unary[:, :12], whole.pairwise[:, :11], whole.budgets[:, :4])


@pytest.mark.parametrize("name", ["d1", "d2", "d3", "d4", "trees"])
def test_the_labels_are_the_brute_force_optimum(name):
    found = shortened(name)
    for k, label in enumerate(exact_map(found)):
        value = sum(found.unary[k, i, STATES[:, i]] for i in range(12))
        value += sum(found.pairwise[k, c, STATES[:, i], STATES[:, j]] for c, (i, j) in enumerate(found.pairs))
        for start, most in enumerate(found.budgets[k]):
            value[STATES[:, start : start + 9].sum(axis=1) > most] = -np.inf
        assert label.tolist() == STATES[value.argmax()].tolist()


@pytest.mark.parametrize("solve", [map_solvers.max_product, map_solvers.mplp, map_solvers.linear_programme])
def test_each_baseline_is_exact_on_trees_and_on_one_budget_alone(solve):
    trees, chain = shortened("trees"), shortened("d3")
    budget = Instances(chain.parents[:8], chain.unary[:, :9], 0 * chain.pairwise[:, :8], chain.budgets[:, :1])
    assert budget.breaks_a_budget(budget.unary.argmax(axis=2)).any()
    for instances in (trees, budget):
        np.testing.assert_array_equal(solve(instances), exact_map(instances))


@pytest.mark.parametrize("settings", [{"sets": "d3", "window": 4}, {"sets": "d4"}, {"sets": "trees", "pairwise": True}])
def test_training_batches_give_what_the_serving_encoder_does(settings):
    recipe = load_recipe("map", settings | {"held_out_instances": 1, "batch_size": 3, "repeats": 2})
    experiment = MapTask.prepare(recipe.model, recipe.data, recipe.train, None)
    task, network = experiment.task, experiment.task.network()
    [fast] = next(experiment.batches.epoch(np.random.default_rng(0)))
    instances, collator = draw(settings["sets"], 3, np.random.default_rng(0)), task.collator()
    slow = collator.pad([collator.encode(record) for record in task.records(instances, exact_map(instances))])
    np.testing.assert_array_equal(fast.targets, slow.targets)
    np.testing.assert_allclose(network(fast.inputs).detach(), network(slow.inputs).detach(), atol=1e-5)

"""The FGNNs on any factor graph as lists of steps. `FactorNetwork` and `MaxProductNetwork` are the originals."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.factors.edges import edge_tables
from graphkiln.runtime.tasks.factors.fgnn_steps import FGNN_SETTINGS, FactorSteps, Q
from graphkiln.runtime.tasks.steps import Layer, Linear, Load, Network, Step, require_known
from graphkiln.runtime.tasks.tensors import Layout, Tensors


def labeller(config: FGNNConfig, weights: Mapping[str, np.ndarray], layout: Layout, classes: int) -> Network:
    require_known(config, FGNN_SETTINGS)
    steps, types = FactorSteps(weights), sum(name.startswith("members") for name in layout)
    loads = _loads(steps, layout)
    names = "variable_features", *(f"features{k}" for k in range(types))
    f, *g = (steps.linear(f"embed.{k}", loads[name], config.width, bulk=False) for k, name in enumerate(names))
    arities = [layout[f"members{k}"].axes[1] for k in range(types)]  # A number, if each position has its weights.
    kinds = [Q(n if isinstance(n, int) else 0, loads.get(f"edge_features{k}")) for k, n in enumerate(arities)]
    steps.linear("head", steps.fgnn("fgnn", config, f, g, kinds), classes, bulk=False)
    return _network(steps, list(loads), types, lambda scores: scores, pairwise=config.pairwise)


def constructed(
    iterations: int, weights: Mapping[str, np.ndarray], layout: Layout, states: int, arity: int, degree: int
) -> Network:
    steps = FactorSteps(weights)
    loads = _loads(steps, layout)
    if loads["variable_features"].width != states + 1:
        raise InputError(f"its variables' features are not those of {states} states; export the bundle again")

    def fixed(x: Step, weight: np.ndarray, *addends: Step) -> Step:
        return steps.add(Linear(len(weight), (x,), (Layer(weight, None, bulk=False),), addends))

    def with_slots(x: Step, slots: int) -> Step:
        """Less its mask, and with room for so many messages."""
        return fixed(x, np.pad(np.eye(x.width - 1), ((0, slots * states), (0, 1))))

    def messages(name: str, g: Step, f: Step, width: int) -> Step:
        hidden = [steps.outputs_of(f"{name}.from_factor")]
        while deeper := steps.outputs_of(f"{name}.deeper.{len(hidden) - 1}"):
            hidden.append(deeper)
        return steps.q(name, steps.m(name, g, f, 0, hidden), 0, Q(shares=loads["edge_features0"]), width)

    f, g = with_slots(loads["variable_features"], degree), with_slots(loads["features0"], arity)
    for _ in range(iterations):
        g = steps.at_factors(messages("to_factors.0", g, f, g.width), 0)
        f = steps.at_variables([messages("to_variables.0", g, f, f.width)], "max")
    fixed(f, np.kron(np.arange(1 + degree) > 0, np.eye(states)), with_slots(loads["variable_features"], 0))
    return _network(steps, list(loads), 1, lambda beliefs: beliefs - beliefs.max(axis=1, keepdims=True))


def _loads(steps: FactorSteps, layout: Layout) -> dict[str, Load]:
    """The variables' come first."""
    return {name: steps.add(Load(int(spec.axes[-1]))) for name, spec in layout.items() if "features" in name}


def _network(
    steps: FactorSteps,
    features: list[str],
    types: int,
    finish: Callable[[np.ndarray], np.ndarray],
    *,
    pairwise: bool = False,
) -> Network:
    tables, width = list(steps.tables), steps[-1].width

    def rows(item: Tensors, name: str) -> np.ndarray:
        if name.startswith("edge_features"):
            return item[name].transpose(1, 0, 2)[item[name.replace("edge_features", "member_mask")].T > 0]
        return item[name]

    def inputs_of(item: Tensors) -> list[np.ndarray]:
        own = [{name: item[f"{name}{k}"] for name in ("members", "member_mask", "incidence")} for k in range(types)]
        edges = edge_tables(own, pairwise=pairwise)
        return [rows(item, name).astype(np.float32, order="C") for name in features] + [edges[name] for name in tables]

    def outputs(items: Sequence[Tensors], answers: np.ndarray) -> list[np.ndarray]:
        sizes = (len(item["variable_features"]) for item in items)
        return [finish(row.reshape(-1, width)[:n]) for row, n in zip(answers, sizes, strict=True)]

    return Network(steps, lambda given: len(given[0]), lambda items: list(map(inputs_of, items)), outputs)

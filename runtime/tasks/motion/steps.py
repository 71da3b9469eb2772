"""The forecaster as a list of steps. The PyTorch module of that name is the original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.factors.edges import edge_tables
from graphkiln.runtime.tasks.factors.fgnn_steps import FGNN_SETTINGS, FactorSteps, Q
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.runtime.tasks.motion.config import EDGE_FEATURES, MotionConfig, cosine_basis
from graphkiln.runtime.tasks.steps import Layer, Linear, Load, Network, Table, require_known
from graphkiln.runtime.tasks.tensors import Tensors


@dataclass(frozen=True)
class Body:
    """What a checkpoint's task says of the skeleton."""

    scopes: tuple[tuple[int, ...], ...]
    mean: tuple[tuple[float, ...], ...]
    deviation: tuple[tuple[float, ...], ...]

    def require_of(self, joints: int) -> None:
        shaped = all([len(row) for row in rows] == [6] * joints for rows in (self.mean, self.deviation))
        if not shaped or not all(0 <= joint < joints for scope in self.scopes for joint in scope):
            raise InputError(f"its factors and scales are not those of {joints} joints; export the bundle again")


def forecaster(config: MotionConfig, weights: Mapping[str, np.ndarray], body: Body, past: int, future: int) -> Network:
    require_known(config, (*FGNN_SETTINGS, "factors", "dropout", "cosines"))
    joints, width, outputs = len(body.mean), config.width, 6 * (config.cosines or future)
    tables = factor_tables(body.scopes, joints)
    steps = FactorSteps(weights, edge_tables([tables], pairwise=config.pairwise))
    x, each_joint = steps.add(Load(6 * past)), steps.add(Table(1, np.arange(joints + 1)[:, None]))
    read = steps.weight("read", joints, x.width, width).transpose(0, 2, 1)
    read = read + steps.weight("read_shared.weight", width, x.width)
    bias = steps.weight("joint", joints, width) + steps.weight("read_shared.bias", width)
    f = steps.add(Linear(width, (x,), (Layer(read, bias, bulk=False),), runs=each_joint))
    g = steps.add(Load(width, steps.weight("factor", 1, len(body.scopes), width)[0]))
    edge = steps.weight("edge", 1, *tables["members"].shape, EDGE_FEATURES)[0]
    kind = Q(features=steps.add(Load(EDGE_FEATURES, edge.transpose(1, 0, 2)[tables["member_mask"].T > 0])))
    last = steps.fgnn("fgnn", config, f, [g], [kind])
    write = steps.weight("write", joints, width + x.width, outputs).transpose(0, 2, 1)
    halves = tuple(Layer(half, None, bulk=False) for half in np.split(write, [width], axis=2))
    steps.add(Linear(outputs, (last, x), halves, runs=each_joint))

    mean, deviation = np.array(body.mean), np.array(body.deviation)
    inverse, scale = (deviation > 0) / deviation.clip(min=0.05), deviation / 4
    basis = cosine_basis(config.cosines, future) if config.cosines else None

    def inputs_of(item: Tensors) -> list[np.ndarray]:
        poses = (item["poses"] - mean) * inverse
        poses[:-1] = 4 * (poses[1:] - poses[:-1])
        return [poses.transpose(1, 0, 2).astype(np.float32, order="C").reshape(joints, -1)]

    def changes(items: Sequence[Tensors], answers: np.ndarray) -> np.ndarray:
        y = answers.reshape(len(items), joints, -1, 6)
        return (y if basis is None else basis @ y).transpose(0, 2, 1, 3) * scale

    return Network(steps, joints, lambda items: list(map(inputs_of, items)), changes)

"""The networks that have an FGNN, as formats 1 and 2 have them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from typing import Any

import numpy as np

from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.types import Type, expect
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.migration.layers import Layers, affine, matrix, relu, total
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.factors.edges import edge_lists
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.runtime.tasks.motion.config import MotionConfig, cosine_basis

Edges = Mapping[str, o.Op]  # One type's `edge_lists`.


def labeller(layers: Layers, inputs: Edges, codec: Any, task: dict[str, Any]) -> o.Op:
    names = "variable_features", *(f"features{k}" for k in range(len(codec.types)))
    f, *g = (layers.linear(f"embed.{k}", inputs[name], bulk=False) for k, name in enumerate(names))
    f = _fgnn(layers, parse(FGNNConfig, task["model"]), f, g, [_of_type(inputs, k) for k in range(len(g))])
    return layers.linear("head", f, bulk=False)


def constructed(layers: Layers, inputs: Edges, codec: Any, task: dict[str, Any]) -> o.Op:
    c, edges = codec.capacity, _of_type(inputs, 0)

    def with_slots(name: str, slots: int) -> o.Op:
        return matrix(x := inputs[name], np.pad(np.eye(x.width - 1), ((0, slots * c.states), (0, 1))))

    f, g = with_slots("variable_features", c.degree), with_slots("features0", c.arity)
    for _ in range(parse(FGNNConfig, task["model"]).repeats):
        g = o.Scatter(_messages(layers, "to_factors.0", g, f, edges), edges["edge_factor"], "max")
        f = o.Scatter(_messages(layers, "to_variables.0", g, f, edges), edges["edge_variable"], "max")
    heard = matrix(f, np.kron(np.arange(1 + c.degree) > 0, np.eye(c.states)))
    beliefs = total(heard, with_slots("variable_features", 0))
    return o.apply("subtract", beliefs, o.Reduce(o.Reshape(beliefs, Type((*f.axes, c.states))), "max", (0,)))


def decoder(layers: Layers, inputs: Edges, codec: Any, task: dict[str, Any]) -> o.Op:
    code, config = codec.code, parse(FGNNConfig, task["model"])
    llr, syndrome = (o.Reshape(x, Type(_axes(x.width))) for x in (inputs["llr"], inputs["syndrome"]))
    bit_degree, check_degree = (_rows(each[:, None]) for each in code.scaled_degrees)
    size = o.apply("minimum", o.apply("abs", llr), 100)
    bit = affine(o.apply("log", affine(size, 1, 1)), 2, -3), affine(o.apply("exp", affine(size, -0.5)), 4, -1)
    h = relu(layers.linear("read_bit", o.Join((*bit, bit_degree)), bulk=False))
    h = relu(total(h, layers.linear("read_word", o.Reduce(h, "mean"), bulk=False)))
    f = layers.linear("embed_bit", h, bulk=False)
    g = layers.linear("embed_check", o.Join((affine(syndrome, 2, -1), check_degree)), bulk=False)
    flip = layers.linear("flip", _fgnn(layers, config, f, [g], [_fixed(code.checks, code.bits, config)]), bulk=False)
    return o.Reshape(o.apply("where", o.apply("greater", llr, 0), affine(flip, -1), flip), codec.output.type)


@dataclass(frozen=True)
class _Body:
    scopes: tuple[tuple[int, ...], ...]
    mean: tuple[tuple[float, ...], ...]
    deviation: tuple[tuple[float, ...], ...]


def forecaster(layers: Layers, inputs: Edges, codec: Any, task: dict[str, Any]) -> o.Op:
    config, weights, joints = parse(MotionConfig, task["model"]), layers.weights, len(codec.skeleton.parents)
    body = parse(_Body, {name: task[name] for name in ("scopes", "mean", "deviation")})
    shaped = all([len(row) for row in rows] == [6] * joints for rows in (body.mean, body.deviation))
    inside = all(0 <= joint < joints for scope in body.scopes for joint in scope)
    expect(shaped and inside, f"its factors and scales are not those of {joints} joints")
    mean, deviation = (np.tile(each, codec.past) for each in (body.mean, body.deviation))

    by_joint = np.arange(codec.past * joints * 6).reshape(-1, joints, 6).swapaxes(0, 1)
    x: o.Op = o.Reshape(o.pick(inputs["poses"], by_joint), Type((joints,), 6 * codec.past))
    x = o.apply("multiply", o.apply("subtract", x, _rows(mean)), _rows((deviation > 0) / deviation.clip(min=0.05)))
    steps = o.apply("subtract", o.pick(x, range(6, x.width)), o.pick(x, range(x.width - 6)))
    x, joint = o.Join((affine(steps, 4), o.pick(x, range(x.width)[-6:]))), _index(np.arange(joints), joints)
    f = matrix(x, weights["read"].swapaxes(-1, -2), joint)
    f = total(f, layers.linear("read_shared", x, bulk=False), _rows(weights["joint"]))
    f = _fgnn(
        layers, config, f, [_rows(weights["factor"][0])], [_fixed(body.scopes, joints, config, weights["edge"][0])]
    )
    y = matrix(o.Join((f, x)), weights["write"].swapaxes(-1, -2), joint)
    y = matrix(y, np.kron(cosine_basis(config.cosines, codec.future), np.eye(6))) if config.cosines else y
    y = o.Reshape(o.apply("multiply", y, _rows(np.tile(body.deviation, codec.future) / 4)), codec.output.type)
    return o.pick(y, np.arange(y.width).reshape(joints, -1, 6).swapaxes(0, 1))


def _fgnn(layers: Layers, config: FGNNConfig, f0: o.Op, g0: Sequence[o.Op], types: Sequence[Edges]) -> o.Op:
    def update(name: str, x: o.Op, message: o.Op, first: o.Op) -> o.Op:
        x = total(x, message, *[first] * config.reinject)
        x = total(x, layers.mlp(f"{name}.mlp", x, 2)) if config.node_mlp else x
        return o.LayerNorm(x, layers.weights[f"{name}.norm.weight"], layers.weights[f"{name}.norm.bias"], 1e-5)

    def at_variables(messages: Sequence[o.Op], how: Any) -> o.Op:
        empty = -np.inf if how == "max" and len(types) > 1 else 0.0
        each = [o.Scatter(x, own["edge_variable"], how, empty) for x, own in zip(messages, types, strict=True)]
        x = reduce(lambda a, b: o.apply("add" if how == "sum" else "maximum", a, b), each[1:], each[0])  # type: ignore[arg-type, return-value]
        return o.apply("where", o.apply("equal", x, empty), 0, x) if empty else x

    f, g = f0, g0
    for name in [f"fgnn.layers.{number}" for number in range(config.layers)] * config.repeats:
        if config.pairwise:
            sent = [_pairwise(layers, f"{name}.messages.{k}", g0[k], f, own) for k, own in enumerate(types)]
            f = update(f"{name}.update", f, at_variables(sent, "max"), f0)
            continue
        new = []
        for k, own in enumerate(types):
            heard = o.Scatter(_messages(layers, f"{name}.to_factors.{k}", g[k], f, own), own["edge_factor"], "max")
            new.append(update(f"{name}.factor_updates.{k}", g[k], heard, g0[k]))
        read = g if config.simultaneous else new
        sent = [_messages(layers, f"{name}.to_variables.{k}", read[k], f, own) for k, own in enumerate(types)]
        if config.aggregate == "sum" and isinstance(q := sent[0], o.Linear) and len(sent) == 1 and not q.by:
            arriving: o.Op = q.changed(x=at_variables([q.x], "sum"))  # Q is linear, so it runs on fewer rows.
        else:
            arriving = at_variables(sent, config.aggregate)
        f, g = update(f"{name}.variable_update", f, arriving, f0), new
    return f


def _on_edges(g: o.Op, f: o.Op, edges: Edges) -> o.Op:
    return total(o.Gather(g, edges["edge_factor"]), o.Gather(f, edges["edge_variable"]))


def _messages(layers: Layers, name: str, g: o.Op, f: o.Op, edges: Edges) -> o.Op:
    m = relu(_on_edges(layers.linear(f"{name}.from_factor", g), layers.linear(f"{name}.from_variable", f), edges))
    if depth := next(k for k in count() if not layers.has(f"{name}.deeper.{k}")):
        m = relu(layers.mlp(f"{name}.deeper", m, depth))
    if shares := edges.get("edge_rows"):
        shares = layers.mlp(f"{name}.mixture", shares, 2, bulk=False) if layers.has(f"{name}.mixture.0") else shares
        y = layers.linear(f"{name}.q", m)
        y = o.apply("multiply", y, o.pick(shares, np.arange(y.width) * shares.width // y.width))
        return o.Reduce(o.Reshape(y, Type((*y.axes, shares.width), y.width // shares.width)), "sum", (0,) * len(y.axes))
    if (by := edges.get("edge_position")) and by.type.indexes:
        return matrix(m, layers.weights[f"{name}.q.weight"].reshape(*by.type.indexes, -1, m.width), by, bulk=True)  # type: ignore[arg-type]
    return layers.linear(f"{name}.q", m)


def _pairwise(layers: Layers, name: str, g: o.Op, f: o.Op, edges: Edges) -> o.Op:
    x = _on_edges(layers.linear(f"{name}.from_factor", g), layers.linear(f"{name}.from_receiver", f), edges)
    x = total(
        o.Gather(layers.linear(f"{name}.from_sender", f), edges["pair_variable"]), o.Gather(x, edges["pair_edge"])
    )
    return o.Scatter(layers.linear(f"{name}.q", relu(x)), edges["pair_edge"], "max")


def _of_type(inputs: Edges, k: int) -> Edges:
    return {stem: x for name, x in inputs.items() if name == (stem := name.rstrip("0123456789")) + str(k)}


def _fixed(scopes: Any, variables: int, config: FGNNConfig, features: np.ndarray | None = None) -> Edges:
    tables = factor_tables(scopes, variables)
    expect(features is None or features.shape[:2] == tables["members"].shape, "its factors are not its weights'")
    lists = edge_lists(tables["members"], tables["member_mask"], features, pairs=config.pairwise)
    counts = {"edge_factor": len(scopes), "pair_edge": len(lists["edge_factor"])}
    del lists["edge_position"]
    return {name: _rows(x) if x.ndim > 1 else _index(x, counts.get(name, variables)) for name, x in lists.items()}


def _axes(length: int) -> tuple[int, ...]:
    return (length,) if length > 1 else ()


def _rows(values: np.ndarray) -> o.Op:
    return o.constant(values.reshape(*_axes(len(values)), -1))


def _index(values: np.ndarray, length: int) -> o.Op:
    return o.Constant(values.astype(np.int32).reshape(*_axes(len(values)), 1), _axes(length))

"""Faults are planted in the exporter itself, and the networks have layers that no input wakes. It must write nothing.

`GRAPHKILN_FIRST_MUTANT` sets the first seed.
"""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn

import own_modules as own
from graphkiln.export import export, exporter, redrawn
from graphkiln.export.capture import arithmetic, raising
from graphkiln.export.onnx import weights as shared_weights
from graphkiln.export.onnx.graph import Graph
from graphkiln.runtime import CheckFailed, FactorGraph, load
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.passes import join
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.factors.task import FactorTask
from support import FIRST_MUTANT, LONG, ROOT, random_classifier, random_graph, randomised, ring

pytestmark = pytest.mark.slow

OTHER = {
    "add": "subtract",
    "multiply": "add",
    "relu": "abs",
    "maximum": "minimum",
    "max": "mean",
    "sum": "max",
    "mean": "sum",
}
OTHER |= {"Add": "Sub", "Mul": "Add", "Relu": "Abs", "Max": "Min", "ReduceMax": "ReduceMean", "ReduceSum": "ReduceMax"}


def factor_graph(rng, n):
    scopes = [rng.permutation(n)[: rng.integers(1, 4)] for _ in range(n)]
    return FactorGraph(n, {"f": {"scopes": scopes, "features": rng.random(n)}}, rng.normal(size=(n, 2)))


def network(kind, seed=0):
    """With random weights; and items."""
    rng = np.random.default_rng(seed)
    if kind == "fgnn":
        codec = FactorCodec(Scaling.identity(2), (FactorType("f", Scaling.identity(1), Scaling(), 0),), (0, 1, 2))
        task = FactorTask(FGNNConfig(width=12, layers=2, node_mlp=True), codec)
        return Checkpoint(task, randomised(task.network(), seed)), [factor_graph(rng, n) for n in range(4, 12)]
    if kind == "colours":
        rings = [ring(n, [k % 3 for k in range(seed, seed + n)]) for n in (9, 12, 15, 18)]
        return random_classifier(rings, seed=seed, width=96, blocks=2, depth=1), rings
    graphs = [random_graph(rng, n, density=0.4) for n in range(4, 12)]
    config = {"pooling": "sum", "sum_scale": 0.3, "head": "mlp", "head_widths": (12,)} if kind == "mlp head" else {}
    return random_classifier(graphs, seed=seed, width=12, blocks=2, **config), graphs


def asleep(checkpoint):
    """Nothing that comes before the second block's or layer's ReLUs can reach them."""
    sleeping = copy.deepcopy(checkpoint.network)
    for name, weight in sleeping.named_parameters():
        if name.endswith("bias") and any(part in name for part in ("1.m1.", "1.m2.", "from_factor")):
            weight.data -= 1e3
    return replace(checkpoint, network=sleeping)


def exported(checkpoint, items, folder, **more):
    write_checkpoint(checkpoint, folder / "c", force=True)
    export(folder / "c", items, out=folder / "b", buckets=1, batch=2, force=True, **more)
    return folder / "b"


# Wrong weights.


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", ["raising", "joining", "writing", "saving"])
def test_one_wrong_bit_of_a_weight_stops_the_export(stage, precision, tmp_path, monkeypatch):
    (checkpoint, items), rng = network("ppgn"), np.random.default_rng(FIRST_MUTANT)
    wanted = (checkpoint := asleep(checkpoint)).network.blocks[1].m2[1].weight.detach().numpy()
    number = rng.choice(wanted.ravel())

    def fault(array):
        array = np.asarray(array)
        if (
            array.size < wanted.size
            or not (here := array == number.astype(array.dtype)).any()
            or array.dtype.kind == "i"
        ):
            return array
        (array := array.copy()).view(f"u{array.itemsize}")[here] += (
            1 if array.itemsize == 2 else 1 << 16 * (precision == "bf16")
        )
        return array

    def after(function):
        return lambda *arguments, **more: fault(function(*arguments, **more))

    if stage in ("raising", "joining"):
        module = arithmetic if stage == "raising" else join
        monkeypatch.setattr(module, "derived", after(module.derived))
    elif stage == "writing":
        honest = Graph.constant
        monkeypatch.setattr(Graph, "constant", lambda self, x, *kind: honest(self, fault(x), *kind))
    else:
        honest = shared_weights.SharedWeights._store
        monkeypatch.setattr(shared_weights.SharedWeights, "_store", lambda self, x: honest(self, fault(x)))
    with pytest.raises(CheckFailed, match=r"blocks\.1\.m2\.1"):
        exported(checkpoint, items, tmp_path, precision=precision, budget=1)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("name", ["0.weight", "1.bias", "4.weight", "4.bias"])
def test_no_kind_of_array_is_spoilt_in_the_program_unseen(name, tmp_path, monkeypatch):
    """A row of a table, the folded bias of a unit that never wakes, and a layer with one output."""
    layers = nn.Embedding(500, 4), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)
    module, honest = randomised(nn.Sequential(*layers)), raising.tidied
    module[1].bias.data[-1] = -50
    place, field = name[0], {"0.weight": "values", "4.weight": "weight"}.get(name, "bias")

    def spoilt(op, _):
        mine = op.place == place or field == "values"
        if not (mine and field in op.fields and (field != "values" or op.values.size == 2000)):
            return op
        (array := op.fields[field].copy()).flat[-1] *= 1 + 2e-7
        return op.changed(**{field: array})

    monkeypatch.setattr(raising, "tidied", lambda program: honest(program).rewritten(spoilt))
    with pytest.raises(CheckFailed, match="that the checkpoint does not give"):
        export(module, [torch.arange(n) for n in (3, 5, 9)], out=tmp_path / "b", buckets=1, batch=1)


# Wrong operators.


def in_the_program(seed, patch):
    honest, done = raising.tidied, []

    def options(op, earlier):
        yield from ((f"{op.name} is dropped", x) for x in op.operands if x.type == op.type)
        for key, value in op.fields.items():
            if value is True and key == "relu":
                yield "a ReLU is dropped", op.changed(relu=False)
            if key == "addends" and value:
                yield "an addend is dropped", op.changed(addends=value[1:])
            if key in ("function", "how") and value in OTHER and not (isinstance(op, o.Scatter) and value == "max"):
                yield f"{value} is swapped", op.changed(**{key: OTHER[value]})
        if isinstance(op, o.Product):
            yield "a product's operands are swapped", op.changed(a=op.b, b=op.a)
        for x in op.operands:
            for y in [y for y in earlier if y.type == x.type and y is not x][-1:]:
                yield f"{op.name} is rewired", op.reading(lambda each, x=x, y=y: y if each is x else each)

    def tidied(program):
        ops = (program := honest(program)).ops
        every = [(op, *option) for k, op in enumerate(ops) for option in options(op, ops[:k])]
        chosen, what, other = every[np.random.default_rng(seed).integers(len(every))]
        done.append(f"{what} in {chosen.place}")
        return program.rewritten(lambda op, old: other if old is chosen else op)

    patch.setattr(raising, "tidied", tidied)
    return done


def in_the_onnx_files(seed, patch, colours):
    """Only in the last form, and for either one item or a batch."""
    honest, done = Graph.model, []

    def options(graph, node):
        first, shape = node.input[0], graph.shapes.get(node.output[0])
        if node.op_type in OTHER:
            yield f"{node.op_type} is swapped", OTHER[node.op_type], list(node.input)
        for x in (x for x in node.input[node.op_type == "Where" :] if shape and graph.shapes.get(x) == shape):
            if graph.types[x] == graph.types[node.output[0]]:
                yield f"{node.op_type} is dropped", "Identity", [x]
        earlier = [each.output[0] for each in graph.nodes[: graph.nodes.index(node)] if each.output[0] != first]
        kind = graph.shapes.get(first), graph.types[first]
        if node.op_type in ("Conv", "MatMul") and kind[0]:
            for y in [y for y in earlier if (graph.shapes.get(y), graph.types[y]) == kind][-1:]:
                yield f"{node.op_type} is rewired", node.op_type, [y, *node.input[1:]]

    def model(self, *arguments):
        if (self.batch > 1) == seed % 4 // 2 and ("pick1" in self.layout) == colours:
            every = [(node, *option) for node in self.nodes for option in options(self, node)]
            node, what, operator, inputs = every[np.random.default_rng(seed).integers(len(every))]
            kept = {x.name: helper.get_attribute_value(x) for x in node.attribute if operator != "Identity"}
            node.CopyFrom(helper.make_node(operator, inputs, list(node.output), node.name, **kept))
            done.append(f"{what} at {node.name}")
        return honest(self, *arguments)

    patch.setattr(Graph, "model", model)
    return done


def changes_nothing(kind, folder, patch):
    """On other networks and other items, with the gate taken out, both backends still answer as the original does."""
    patch.setattr(exporter, "check_new_bundle", lambda *_: ((), ()))
    patch.setattr(exporter, "check_structure", lambda *_: "")
    for seed in (1, 2, 3):
        checkpoint, items = network(kind, seed)
        bundle = open_bundle(exported(checkpoint, items, folder))
        items += [case.item for case in bundle.cases()]
        wanted = np.concatenate(list(map(Original(checkpoint), items)), axis=None)
        for backend in ("native-cpu", "onnxruntime-cpu"):
            with load(bundle.path, backend, threads=1) as model:
                for found in (model.predict(items), [model.predict([item])[0] for item in items]):
                    if not np.allclose(np.concatenate(found, axis=None), wanted, 1e-5, 1e-5):
                        return False
    return True


@pytest.mark.parametrize("kind", ["ppgn", "mlp head", "colours", "fgnn"])
def test_a_wrong_operator_passes_only_if_it_changes_nothing(kind, tmp_path, recwarn):
    (checkpoint, items), tally = network(kind), Counter()
    for seed in range(FIRST_MUTANT, FIRST_MUTANT + (152 if LONG else 4)):
        with pytest.MonkeyPatch.context() as patch:
            done = in_the_onnx_files(seed, patch, kind == "colours") if seed % 2 else in_the_program(seed, patch)
            try:
                exported(asleep(checkpoint), items, tmp_path)
            except CheckFailed as error:
                tally["caught with redrawn weights" if "wake every unit" in str(error) else "caught before"] += 1
            else:
                assert changes_nothing(kind, tmp_path, patch), f"seed {seed}: {done[0]}"
                tally[f"changes nothing: {done[0].split(' at ')[0]}"] += 1
    print(kind, dict(tally))


def test_only_the_redrawn_weights_show_an_operator_that_is_asleep(tmp_path, monkeypatch):
    (checkpoint, items), honest = network("ppgn"), raising.tidied

    def swapped(op, _):
        return op.changed(a=op.b, b=op.a) if isinstance(op, o.Product) and op.place == "blocks.1" else op

    monkeypatch.setattr(raising, "tidied", lambda program: honest(program).rewritten(swapped))
    with pytest.raises(CheckFailed, match="with weights that wake every unit"):
        exported(asleep(checkpoint), items, tmp_path)
    monkeypatch.setattr(exporter, "check_structure", lambda *_: "")
    exported(asleep(checkpoint), items, tmp_path)


class Sleepy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Linear(9, 2)
        self.norm.running_mean += 1e3

    def forward(self, adjacency):
        degree = adjacency.sum(-1).reshape(-1, 1)
        return self.last(torch.cat([degree, self.norm(self.first(degree).tanh()).relu()], 1)).sum(0)


def test_a_modules_sleeping_operator_is_checked_on_a_copy(tmp_path, monkeypatch):
    module, items, honest = Sleepy(), [(own.adjacency(n),) for n in range(3, 9)], raising.tidied
    before = {name: (x.data_ptr(), x.clone()) for name, x in module.state_dict().items()}

    def swapped(op, _):
        return op.changed(function="sigmoid") if op.name == "tanh" else op

    monkeypatch.setattr(raising, "tidied", lambda program: honest(program).rewritten(swapped))
    with pytest.raises(CheckFailed, match="with weights that wake every unit"):
        export(module, items, out=tmp_path / "b", buckets=1, batch=1)
    for name, x in module.state_dict().items():
        assert (x.data_ptr(), x.equal(before[name][1])) == (before[name][0], True)


@pytest.mark.parametrize("name", ["mutag", "qm9", "map-paper", "motion"])
def test_the_redrawn_weights_wake_the_units(name):
    checkpoint = read_checkpoint(ROOT / "artifacts" / name)
    task, rng, woken = checkpoint.task, np.random.default_rng(0), {}
    dims = {"nodes": 12, "variables": 12, "factors0": 12, "factors1": 6, "degree0": 4, "degree1": 9}
    items = [record.item for record in task.invent([dims], 8, rng)]

    def note(layer, inputs):
        woken[layer] = woken.get(layer, False) | inputs[0].flatten(0, -2).any(0)

    original = Original(redrawn.redrawn(checkpoint, items[0], 1.0, 0))
    for layer in (each for each in original.network.modules() if isinstance(each, nn.Linear)):
        layer.register_forward_pre_hook(note)
    for item in items:
        original(item)
    hidden = torch.cat([units for layer, units in woken.items() if layer.in_features >= 32])
    assert hidden.float().mean() > 0.98


def test_a_wrong_bit_from_pytorchs_own_exporter_stops_the_export_too(tmp_path, monkeypatch):
    task, items = (pair := network("fgnn"))[0].task, pair[1]
    task = replace(task, model=replace(task.model, pairwise=True, layers=1))
    checkpoint, honest = Checkpoint(task, randomised(task.network())), shared_weights.SharedWeights._store

    def store(self, array):
        (array := array.copy()).flat[3] *= 1 + 2e-7 * (array.shape == (12, 12))
        return honest(self, array)

    monkeypatch.setattr(shared_weights.SharedWeights, "_store", store)
    with pytest.raises(CheckFailed, match="has spoilt the weight"):
        exported(checkpoint, items, tmp_path)

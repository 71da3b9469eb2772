"""graphkiln's own kernels against the PyTorch originals in float64, in every build that this CPU can run."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

from graphkiln.export.capture.raising import raise_program
from graphkiln.runtime import BackendUnavailable, FactorGraph, Graph, InputError, load
from graphkiln.runtime.backends import ranking
from graphkiln.runtime.backends.native.cpu.machine import Machine
from graphkiln.runtime.backends.native.cpu.variants import best_variant
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.program.operators import Input, Linear
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.engines import EngineKey, EnginesManifest
from graphkiln.runtime.store.manifest import write_manifest
from graphkiln.runtime.tasks.factors.codec import FactorCodec, FactorType
from graphkiln.runtime.tasks.factors.config import FGNNConfig, NeuralMaxProductConfig
from graphkiln.runtime.tasks.factors.map_codec import Familiar, MapCodec
from graphkiln.runtime.tasks.scaling import Scaling
from graphkiln.runtime.tasks.tensors import TensorSpec
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.factors.any_model import AnyModelTask
from graphkiln.train.tasks.factors.task import FactorTask
from programs import on_the_cpu
from stock import NETWORKS, assert_close, raw_outputs
from support import (
    AWKWARD_PPGNS,
    RELEASE,
    awkward_ppgn,
    edit_manifest,
    random_classifier,
    random_graph,
    random_model,
    randomised,
    ring,
    without_the_library,
)

pytestmark = pytest.mark.kernels


def compiled(checkpoint, kernels, threads=1):
    return on_the_cpu(raise_program(checkpoint.task, checkpoint.network), checkpoint.task.codec, kernels, threads)


def assert_as_the_original(network, checkpoint, items):
    encoded = [checkpoint.task.codec.encode(checkpoint.task.codec.accept(item)) for item in items]
    assert_close(network(encoded), raw_outputs(checkpoint, encoded))


@pytest.mark.parametrize("config", AWKWARD_PPGNS)
def test_ppgn_answers_as_the_original(kernels, config):
    checkpoint, graphs = awkward_ppgn(config, (12, 1, 2, 3, 7, 53))
    assert_as_the_original(compiled(checkpoint, kernels), checkpoint, graphs)


def test_it_counts_its_arithmetic(kernels):
    task, words = NETWORKS["decoder"]()
    checkpoint = Checkpoint(task, randomised(task.network()))
    assert_as_the_original(network := compiled(checkpoint, kernels), checkpoint, words)
    with FlopCounterMode(display=False) as counter:
        Original(checkpoint)(words[0])
    assert 0.5 < network.machine.operations / 3 / counter.get_total_flops() <= 1  # PyTorch pads the edges.


def mixed_factor_graph(rng, variables, factors):
    """A type for each kind of Q, of any arity. Some variables are in no factor."""

    def some(count, **parts):
        scopes = [rng.permutation(variables)[: rng.integers(1, 5)].tolist() for _ in range(count)]
        rows = {
            "features": rng.normal(size=(count, 2)),
            "edge_features": [rng.normal(size=(len(s), 3)) for s in scopes],
        }
        return {"scopes": scopes} | {name: rows[name] for name in parts}

    types = {"a": some(factors[0], features=1), "b": some(factors[1]), "c": some(factors[2], edge_features=1)}
    return FactorGraph(
        variables, {k: own for k, own in types.items() if own["scopes"]}, rng.normal(size=(variables, 2))
    )


@pytest.mark.parametrize(
    "config",
    [
        FGNNConfig(width=9, layers=2, depth=2),
        FGNNConfig(width=70, layers=1, repeats=2, aggregate="sum", node_mlp=True, reinject=True),
        FGNNConfig(width=16, layers=2, simultaneous=True),
        FGNNConfig(width=20, layers=2, pairwise=True, reinject=True),
    ],
)
def test_fgnn_answers_on_any_factor_graph_as_the_original(kernels, config):
    rng, none, two = np.random.default_rng(0), Scaling(), Scaling.identity(2)
    types = FactorType("a", two, none, 5), FactorType("b", none, none, 0), FactorType("c", none, Scaling.identity(3), 0)
    task = FactorTask(config, FactorCodec(two, types, (0, 1, 2)))
    checkpoint = Checkpoint(task, randomised(task.network()))
    sizes = (9, (4, 3, 2)), (1, (1, 1, 1)), (300, (280, 20, 130)), (6, (2, 1, 1))
    network, items = compiled(checkpoint, kernels, 3), [mixed_factor_graph(rng, *size) for size in sizes]
    assert_as_the_original(network, checkpoint, items)
    for factors in ((0, 0, 0), (0, 2, 0), (3, 0, 1)):
        assert_as_the_original(network, checkpoint, [mixed_factor_graph(rng, 4, factors)])


def test_neural_max_product_answers_as_the_original(kernels):
    rng, task = np.random.default_rng(0), AnyModelTask(NeuralMaxProductConfig(19, 5), MapCodec(Familiar(7, 5, 12)))
    checkpoint = Checkpoint(task, randomised(task.network()))
    models = [random_model(rng, cycles, zeros) for cycles in (0, 2, 6) for zeros in (0, 0.2)]
    overlapping = [(0, 1, 2), (2, 3, 4), (4, 5, 0), (1, 2, 6), (6, 1, 7), (7, 6, 3)]
    for states, scopes in (((3,), [(0,)]), ((19, 2, 21), [(0, 1), (1, 2), (2, 0)]), ((5,) * 8, overlapping)):
        tables = tuple(rng.normal(size=[states[i] for i in scope]) for scope in scopes)
        models.append(GraphicalModel(states, tuple(scopes), tables))
    assert task.codec.encode(models[-1])["joint_on_cycle"].any()
    assert_as_the_original(compiled(checkpoint, kernels, 2), checkpoint, models)


def test_threads_and_batch_mates_change_no_bit(kernels):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n) for n in (30, 9, 22, 17)]
    checkpoint = random_classifier(graphs, width=80)
    items = list(map(checkpoint.task.codec.encode, graphs))
    alone, shared = (compiled(checkpoint, kernels, threads) for threads in (1, 3))
    expected = alone(items)
    np.testing.assert_array_equal(shared(items), expected)
    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(lambda item: shared([item]), items * 5)))
    np.testing.assert_array_equal(found, np.tile(expected, (5, 1)))


def test_a_nan_inside_the_network_reaches_the_output(kernels):
    checkpoint = random_classifier([ring(5)], width=8, relu_after_m4=True)
    checkpoint.network.blocks[0].m1[0].bias.data[3] = np.nan
    assert np.isnan(compiled(checkpoint, kernels)([checkpoint.task.codec.encode(ring(5))])).all()


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "items"), [(1, 1), (2, 1), (2, 3)])
def test_a_signal_ends_a_call_and_the_machine_still_answers(threads, items):
    """The signal is counted in the process's own CPU time, of which the call would take a minute."""
    weight, x = np.eye(256, dtype=np.float32)[::-1] + 1e-9, np.ones((20_000, 256), np.float32)
    spec = TensorSpec("float32", ("rows", 256))
    op, bias = Input("x", spec.type), np.zeros(256, np.float32)
    for _ in range(5000):
        op = Linear(op, weight, bias)
    machine = Machine(best_variant(), Program(op), {"x": spec}, spec, "fp32", threads)
    with pytest.raises(KeyboardInterrupt), interrupted_soon():
        machine([{"x": x}] * items)
    assert machine.operations == 0  # No item was finished.
    np.testing.assert_allclose(machine([{"x": x[:1]}]), 1, rtol=1e-2)


@pytest.mark.slow
def test_a_signal_ends_a_call_through_the_host_path():
    checkpoint = random_classifier([ring(5)], width=2, blocks=200)
    machine = compiled(checkpoint, best_variant(), 2).machine
    host = checkpoint.task.codec.host_path({"nodes": 1500})
    graphs = [ring(1500)]
    with pytest.raises(KeyboardInterrupt), interrupted_soon():
        host.on_cpu(machine.address, graphs, np.empty((1, 2)), 0)
    assert machine.operations == 0


@contextmanager
def interrupted_soon():
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_weights_that_are_not_an_old_manifests_are_refused_before_any_kernel_runs(copy):
    folder = copy(RELEASE / "graph-classification/model.kiln")
    edit_manifest(folder / "checkpoint", lambda manifest: manifest["task"]["model"].update(depth=2))
    edit_manifest(folder)
    with pytest.raises(InputError, match=r"does not describe a network for this task \('blocks\.0\.m1\.1"):
        load(folder, "native-cpu").predict([Graph(1, node_labels=[0])])


@pytest.mark.parametrize(
    ("task", "part", "change", "message"),
    [
        ("motion", "checkpoint", lambda m: m["task"]["scopes"][0].append(999), "factors and scales are not those"),
        ("motion", "checkpoint", lambda m: m["task"]["mean"].pop(), "factors and scales are not those"),
        ("max-product", "", lambda m: m["codec"]["capacity"].update(states=40), "weights of the shape"),
    ],
)
def test_a_structure_that_is_not_the_weights_is_refused_before_any_kernel_runs(copy, task, part, change, message):
    folder = copy(RELEASE / task / "model.kiln")
    edit_manifest(folder / part, change)
    edit_manifest(folder)
    with pytest.raises(InputError, match=message):
        load(folder, "native-cpu")


def test_without_the_kernels_auto_takes_onnxruntime_and_a_named_backend_says_why(graph_bundle, monkeypatch):
    assert load(graph_bundle).backend == "native-cpu"
    without_the_library(monkeypatch)
    assert load(graph_bundle).backend == "onnxruntime-cpu"
    with pytest.raises(BackendUnavailable, match="it has no kernels"):
        load(graph_bundle, "native-cpu")


def test_measured_speeds_overrule_the_assumed_ones(graph_bundle, tmp_path):
    bundle, speeds = open_bundle(graph_bundle), {"inductor-cpu": 1.0, "native-cpu": 0.5, "onnxruntime-cpu": 1.2}
    (tmp_path / "built").mkdir()
    key = EngineKey("inductor-cpu", "", "", "fp32", bundle.digest)
    write_manifest(tmp_path / "built", "engines", EnginesManifest(key, {}, speeds, {}))
    assert ranking(bundle, "fp32", tmp_path)[-3:] == ["onnxruntime-cpu", "inductor-cpu", "native-cpu"]


def test_an_assumed_speed_does_not_outrank_a_measured_engine(graph_bundle, tmp_path):
    bundle, speeds = open_bundle(graph_bundle), {"tensorrt": 1.0, "onnxruntime-cpu": 0.4}
    (tmp_path / "built").mkdir()
    key = EngineKey("tensorrt", "", "", "fp32", bundle.digest)
    write_manifest(tmp_path / "built", "engines", EnginesManifest(key, {}, speeds, {}))
    assert ranking(bundle, "fp32", tmp_path)[:2] == ["tensorrt", "native-cpu"]

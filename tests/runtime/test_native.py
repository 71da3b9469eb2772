"""graphkiln's own kernels against the PyTorch originals in float64, in every build that this CPU can run."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from graphkiln.runtime import BackendUnavailable, Graph, InputError, Word, load
from graphkiln.runtime.backends import _ranking
from graphkiln.runtime.backends.native.cpu import library
from graphkiln.runtime.backends.native.cpu.program import Machine
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.engines import EngineKey, EnginesManifest
from graphkiln.runtime.store.manifest import write_manifest
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.steps import ppgn
from graphkiln.runtime.tasks.steps import Layer, Linear, Load
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.decoding.codes import varied_code
from graphkiln.train.tasks.decoding.task import ChannelData, DecodingTask
from support import (
    AWKWARD_PPGNS,
    awkward_ppgn,
    edit_manifest,
    random_classifier,
    random_graph,
    randomised,
    ring,
    steps_of,
)

pytestmark = pytest.mark.kernels


@pytest.fixture(params=library.VARIANTS)
def kernels(request):
    if request.param not in library.usable_variants():
        pytest.skip(f"this CPU has no {request.param}")
    return library.open_library(library.usable_variants()[request.param])


def compiled(checkpoint, kernels, threads=1):
    network = steps_of(checkpoint)
    machine = Machine(kernels, network.steps, network.rows, "fp32", threads)

    def run(items):
        return network.outputs(items, machine(network.inputs(items)))

    run.machine = machine
    return run


def assert_as_the_original(network, checkpoint, items):
    outputs = network([checkpoint.task.codec.encode(item) for item in items])
    for output, expected in zip(outputs, map(Original(checkpoint), items), strict=True):
        np.testing.assert_allclose(output, expected, rtol=0, atol=2e-5 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("config", AWKWARD_PPGNS)
def test_ppgn_answers_as_the_original(kernels, config):
    checkpoint, graphs = awkward_ppgn(config, (12, 1, 2, 3, 7, 53))
    assert_as_the_original(compiled(checkpoint, kernels), checkpoint, graphs)


@pytest.mark.parametrize(
    "config",
    [
        FGNNConfig(width=9, layers=2, depth=2),
        FGNNConfig(width=32, layers=1, repeats=3, aggregate="sum", node_mlp=True, reinject=True),
        FGNNConfig(width=20, layers=2, simultaneous=True, reinject=True),
    ],
)
def test_the_decoder_answers_as_the_original_and_counts_its_arithmetic(kernels, config):
    rng = np.random.default_rng(0)
    task = DecodingTask(config, ChannelData(), varied_code(rng))
    checkpoint = Checkpoint(task, randomised(task.network()))
    words = [Word(rng.normal(0, scale, task.code.bits)) for scale in (0, 3, 1e6)]
    network = compiled(checkpoint, kernels)
    assert_as_the_original(network, checkpoint, words)
    with FlopCounterMode(display=False) as counter:
        Original(checkpoint)(words[0])
    assert 0.5 < network.machine.operations / 3 / counter.get_total_flops() <= 1  # PyTorch pads the edges.


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (7, 35, 17), (300, 401, 70)])
def test_a_lower_precision_rounds_exactly_as_stated(kernels, rows, inputs, outputs):
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=(n, inputs)).astype(np.float32) for n in (rows, outputs))
    low, high = x.min(1, keepdims=True).clip(max=0), x.max(1, keepdims=True).clip(min=0)
    step, scale = (high - low) / 255, np.abs(weight).max(1, keepdims=True) / 63
    # An input on a tie may round either way, so none is left near one.
    levels = np.round((x - low) / step)
    x = np.where((x > low) & (x < high), low + step * (levels + 0.8 * ((x - low) / step - levels)), x).astype(
        np.float32
    )
    rounded = {
        "bf16": [torch.from_numpy(each).bfloat16().double().numpy() for each in (x, weight)],
        "int8": [low + step * levels, scale * np.round(weight / scale)],
    }
    for precision, (a, b) in rounded.items():
        steps = [first := Load(inputs), Linear(outputs, (first,), (Layer(weight, None, bulk=True),))]
        found = Machine(kernels, steps, rows, precision, 2)([[x]]).reshape(rows, outputs)
        np.testing.assert_allclose(found, a @ b.T, rtol=0, atol=1e-4)


def test_threads_and_batch_mates_change_no_bit(kernels):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n) for n in (30, 9, 22, 17)]
    checkpoint = random_classifier(graphs, width=64)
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


def test_weights_that_are_not_the_manifests_are_refused_before_any_kernel_runs(graph_bundle, copy):
    folder = copy(graph_bundle)
    edit_manifest(folder / "checkpoint", lambda manifest: manifest["task"]["model"].update(depth=2))
    edit_manifest(folder)
    with pytest.raises(InputError, match=r"does not describe the weight blocks\.0\.m1\.1"):
        load(folder, "native-cpu").predict([Graph(1, node_labels=[0])])


def test_without_the_kernels_auto_takes_onnxruntime_and_a_named_backend_says_why(graph_bundle, monkeypatch):
    assert load(graph_bundle).backend == "native-cpu"
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    monkeypatch.setattr(library, "usable_variants", library.usable_variants.__wrapped__)
    assert load(graph_bundle).backend == "onnxruntime-cpu"
    with pytest.raises(BackendUnavailable, match="not compiled"):
        load(graph_bundle, "native-cpu")


def test_measured_speeds_overrule_the_assumed_ones(graph_bundle, tmp_path):
    bundle, speeds = open_bundle(graph_bundle), {"inductor-cpu": 1.0, "native-cpu": 0.5, "onnxruntime-cpu": 1.2}
    (tmp_path / "built").mkdir()
    key = EngineKey("inductor-cpu", "", "", "fp32", bundle.digest)
    write_manifest(tmp_path / "built", "engines", EnginesManifest(key, {}, speeds, {}))
    assert _ranking(bundle, "fp32", tmp_path)[-3:] == ["onnxruntime-cpu", "inductor-cpu", "native-cpu"]


def test_an_assumed_speed_does_not_outrank_a_measured_engine(graph_bundle, tmp_path):
    bundle, speeds = open_bundle(graph_bundle), {"tensorrt": 1.0, "onnxruntime-cpu": 0.4}
    (tmp_path / "built").mkdir()
    key = EngineKey("tensorrt", "", "", "fp32", bundle.digest)
    write_manifest(tmp_path / "built", "engines", EnginesManifest(key, {}, speeds, {}))
    assert _ranking(bundle, "fp32", tmp_path)[:2] == ["tensorrt", "native-cpu"]


@pytest.mark.parametrize("option", [{"linear": True}, {"product": False}, {"order": 3}, {"gated": True}])
def test_an_option_that_the_steps_do_not_know_is_declined(option):
    @dataclasses.dataclass(frozen=True)
    class Later(PPGNConfig):
        gated: bool = False

    checkpoint = random_classifier([ring(5)], width=4)
    weights = {name: value.numpy() for name, value in checkpoint.network.state_dict().items()}
    assert ppgn(Later(width=4), weights, checkpoint.task.encoding, 2).steps
    with pytest.raises(BackendUnavailable, match=f"no kernels for a network with {next(iter(option))}="):
        ppgn(Later(width=4, **option), weights, checkpoint.task.encoding, 2)

"""The gate against mutations: one row or column of one weight is changed, in the bundle alone.

A mutant that passes the gate must answer as the sound bundle does on 1,000 other inputs. Nothing here knows a
network's insides: the weights are whatever real tensors the bundle's files hold.
"""

import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper

from graphkiln.export import export
from graphkiln.runtime import load, verify
from graphkiln.runtime.parity.comparison import FP32_TOLERANCE
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.text.records import ReadOptions
from graphkiln.train.checkpoint import read_checkpoint
from support import LONG, RELEASE, ROOT, edit_manifest, real_data

pytestmark = pytest.mark.slow

CHANGES = {
    "zeroed": lambda x, size, rng: 0 * x,
    "negated": lambda x, size, rng: -x,
    "redrawn": lambda x, size, rng: rng.normal(0, size, x.shape),
    "raised by 1%": lambda x, size, rng: 1.01 * x,
}
# The shipped checkpoint of each task, and its data.
SHIPPED = {
    "mutag": "graphs/benchmark/MUTAG.zip",
    "ldpc": "ldpc/96.3.963.alist",
    "map": None,
    "motion": "motion/cmu_mocap",
}


def mutated(weight, rng):
    axis, how, changed = rng.integers(weight.ndim), rng.choice(list(CHANGES)), weight.copy()
    where = (slice(None),) * axis + (int(rng.integers(weight.shape[axis])),)
    changed[where] = CHANGES[how](weight[where], np.sqrt(np.mean(weight**2)), rng)
    return changed, f"{how} at {where[-1]} on axis {axis} of {weight.shape}"


def mutate(folder, rng, backend):
    """Our kernels read the checkpoint's weights, and ONNX Runtime those of the files, wherever they stand."""
    if backend == "native-cpu":
        weights = safetensors.numpy.load_file(file := folder / "checkpoint/weights.safetensors")
        name = rng.choice(sorted(name for name, weight in weights.items() if weight.ndim))
        weights[name], what = mutated(weights[name], rng)
        safetensors.numpy.save_file(weights, file)
        edit_manifest(folder / "checkpoint")
    else:
        models = {file: onnx.load(file) for file in sorted(folder.glob("onnx/fp32-*.onnx"))}
        tensors = [x for model in models.values() for x in model.graph.initializer if x.data_type == x.FLOAT and x.dims]
        distinct = {x.raw_data: x for x in tensors if len(set(numpy_helper.to_array(x).flat)) > 2}  # No masks.
        chosen = list(distinct.values())[rng.integers(len(distinct))]
        name, old, (changed, what) = chosen.name, chosen.raw_data, mutated(numpy_helper.to_array(chosen), rng)
        for tensor in (x for x in tensors if x.raw_data == old):
            tensor.raw_data = changed.tobytes()
        for file, model in models.items():
            file.write_bytes(model.SerializeToString())
    edit_manifest(folder)
    return f"{name} {what}, on {backend}"


def other_inputs(folder, data=None):
    """Real items that are no golden case, and then invented ones."""
    bundle, task = open_bundle(folder), read_checkpoint(folder).task
    golden = {repr(bundle.codec.dump_item(case.item)) for case in bundle.cases()}
    real = [r.item for r in task.examples(data, ReadOptions(), 1200)] if data is not False else []
    shapes = [b.dims for b in bundle.manifest.buckets if (b.form, b.batch) == (bundle.manifest.buckets[0].form, 1)]
    items = [item for item in real[:1200] if repr(bundle.codec.dump_item(item)) not in golden]
    return [*items, *(record.item for record in task.invent(shapes, 1000, np.random.default_rng(12)))][:1000]


def survivors(sound, items, count, scratch):
    def answers(folder, backend):
        with load(folder, backend, threads=1) as model:
            return np.concatenate([x.reshape(-1, x.shape[-1]) for x in model.predict(items)])

    result = verify(sound, threads=1)
    assert result.passed
    backends = [each.backend for each in result.results if each.status == "passed"]
    right, spread = {name: answers(sound, name) for name in backends}, open_bundle(sound).manifest.spread
    tally, wrong = Counter(), []
    for seed in range(count):
        folder, backend = shutil.copytree(sound, scratch / "mutant"), backends[seed % len(backends)]
        what = mutate(folder, np.random.default_rng(seed), backend)
        if not verify(folder, backend, threads=1).passed:
            tally["caught"] += 1
        elif (moved := (np.abs(answers(folder, backend) - right[backend]) / spread).max()) <= FP32_TOLERANCE:
            tally["harmless"] += 1
        else:
            wrong.append(f"seed {seed}: {what}, moves an answer by {moved:.2g}")
        shutil.rmtree(folder)
    print(dict(tally), "survived:", wrong)
    assert tally["caught"]
    return wrong


@pytest.mark.parametrize("task", ["graphs", "decoder", "map", "motion"])
def test_no_harmful_mutant_of_a_small_network_survives(task, graph_bundle, decoder_bundle, tmp_path):
    sound = {"graphs": graph_bundle, "decoder": decoder_bundle}.get(task, RELEASE / task / "model.kiln")
    assert survivors(sound, other_inputs(sound, False), 50 if LONG else 4, tmp_path) == []


@pytest.mark.skipif(not LONG, reason="it takes minutes; run `make test-long`")
@pytest.mark.parametrize("name", SHIPPED)
def test_no_harmful_mutant_of_a_shipped_network_survives(name, tmp_path):
    data = SHIPPED[name] and real_data(SHIPPED[name])
    export(ROOT / "artifacts" / name, data, out=tmp_path / "sound", buckets=2, batch=4)
    assert survivors(tmp_path / "sound", other_inputs(tmp_path / "sound", data), 50, tmp_path) == []

"""The gate against mutations: one row or column of one weight is changed, in the bundle alone.

A mutant that passes the gate must answer as the sound bundle does on 1,000 other inputs. Nothing here knows a
network's insides: the weights are whatever real tensors the bundle's files hold.
"""

import os
import shutil
from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper

from graphkiln.export import export
from graphkiln.export.cases.steadiness import steady
from graphkiln.runtime import Word, load, verify
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.tasks.decoding.golden import invented_rounds
from samples import write_bvh
from support import LONG, RELEASE, ROOT, edit_manifest, long_only, real_data

pytestmark = pytest.mark.slow

FIRST_SEED = int(os.environ.get("GRAPHKILN_FIRST_MUTANT", "0"))
CHANGES = {
    "zeroed": lambda x, size, rng: 0 * x,
    "negated": lambda x, size, rng: -x,
    "redrawn": lambda x, size, rng: rng.normal(0, size, x.shape),
    "raised by 1%": lambda x, size, rng: 1.01 * x,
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
        name, old, (changed, what) = chosen.name, chosen.raw_data, mutated(numpy_helper.to_array(chosen).squeeze(), rng)
        for tensor in (x for x in tensors if x.raw_data == old):
            tensor.raw_data = changed.tobytes()
        for file, model in models.items():
            file.write_bytes(model.SerializeToString())
    edit_manifest(folder)
    return f"{name} {what}, on {backend}"


def other_inputs(folder):
    """From a seed that export does not use. Where rounding grows by itself, an input can prove nothing."""
    bundle, checkpoint, rng = open_bundle(folder), read_checkpoint(folder), np.random.default_rng(12)
    buckets, task = bundle.manifest.buckets, checkpoint.task
    shapes = [bucket.dims for bucket in buckets if (bucket.form, bucket.batch) == (buckets[0].form, 1)]
    items = [record.item for record in task.invent(shapes[:-1] or shapes, 1000, rng)]  # The last is a reserve.
    if task.name != "decoder":
        return items
    items[:500] = [Word(each.llr) for each in invented_rounds(task.codec.code, 1, 500, rng)]
    with load(folder, "native-cpu", threads=1) as model:
        cases = [Case("", *each, edge=True) for each in zip(items, model.predict(items), strict=True)]
    cases = steady(checkpoint, cases, np.array(bundle.manifest.spread), extend=False)
    return [case.item for case in cases if case.held == "outputs"]


def survivors(sound, items, count, scratch):
    def answers(folder, backend):
        with load(folder, backend, threads=1) as model:
            return np.concatenate([(x / spread).ravel() for x in model.predict(items)])

    result = verify(sound, threads=1)
    assert result.passed
    backends = [each.backend for each in result.results if each.status == "passed"]
    right, spread = cache(partial(answers, sound)), open_bundle(sound).manifest.spread
    tally, wrong = Counter(), []
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        folder, backend = shutil.copytree(sound, scratch / "mutant"), backends[seed % len(backends)]
        what = mutate(folder, np.random.default_rng(seed), backend)
        if not verify(folder, backend, threads=1).passed:
            tally["caught"] += 1
        elif (moved := (np.abs(answers(folder, backend) - right(backend))).max()) <= FP32_TOLERANCE:
            tally["harmless"] += 1
        else:
            wrong.append(f"seed {seed}: {what}, moves an answer by {moved:.2g}")
        shutil.rmtree(folder)
    print(dict(tally), "survived:", wrong)
    assert tally["caught"]
    return wrong


def small(task, request, folder):
    if task in ("graph_bundle", "decoder_bundle", "shipped_decoder"):
        return request.getfixturevalue(task)
    data = write_bvh(folder / "clips/walk.bvh", 60).parent if task == "motion" else None
    export(RELEASE / task / "model.kiln/checkpoint", data, out=folder / "sound", buckets=1, batch=1)
    return folder / "sound"


@pytest.mark.parametrize("task", ["graph_bundle", "decoder_bundle", "shipped_decoder", *["map", "motion"] * LONG])
def test_no_harmful_mutant_of_a_small_network_survives(task, request, tmp_path):
    sound = small(task, request, tmp_path)
    assert survivors(sound, other_inputs(sound), 50 if LONG else 4, tmp_path) == []


@long_only
def test_no_harmful_mutant_of_a_trained_network_survives(tmp_path):
    export(
        ROOT / "artifacts/mutag", real_data("graphs/benchmark/MUTAG.zip"), out=tmp_path / "sound", buckets=2, batch=4
    )
    assert survivors(tmp_path / "sound", other_inputs(tmp_path / "sound"), 50, tmp_path) == []

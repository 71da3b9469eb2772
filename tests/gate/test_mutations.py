"""The exact check against mutants: one number in one file of a bundle is changed, and every hash is made valid again.

None may survive, though most are far too small for any input to show. Nothing here knows a network's insides: the
numbers are whatever the files hold. `GRAPHKILN_FIRST_MUTANT` sets the first seed.
"""

import json
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from torch import nn

import own_modules as own
from graphkiln.export import export
from graphkiln.export.single_file import write_single_file
from graphkiln.runtime import verify
from samples import write_bvh
from support import FIRST_MUTANT, FORMATS, LONG, edit_manifest, stored_predictions

pytestmark = pytest.mark.slow

# Each has the checkpoint of a release, and some precisions.
STOCK = {
    "9681b7c/graph-classification": ("fp32", "fp16", "bf16", "int8"),
    "9681b7c/decoder": ("fp32",),
    "772a917/factor-graph": ("fp32", "bf16"),
    "772a917/graph-regression": ("fp32", "fp16"),
    "9681b7c/molecule-regression": ("fp32",),
    "9681b7c/node-classification": ("fp32",),
    "9681b7c/graphical-model": ("fp32",),
    "9681b7c/motion": ("fp32",),
    "772a917/ldpc": ("fp32",),
    "772a917/map": ("fp32",),
    "772a917/max-product": ("fp32",),
}
SUBJECTS = ["module", "single file", *list(STOCK)[: None if LONG else 3]]
MUTANTS = 2000 // len(SUBJECTS) + 1 if LONG else 8
CHANGES = {
    "by its last bit": lambda x, other: (x.view(f"u{x.itemsize}") + 1).view(x.dtype),
    "by a thousandth": lambda x, other: x.astype(float) * 1.001,
    "to 0": lambda x, other: 0 * x,
    "in sign": lambda x, other: -x,
    "to another's value": lambda x, other: other,
}


class Folded(nn.Module):
    """Its batch norm is folded by graphkiln, its weight norm by PyTorch, and its first unit never wakes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.third = nn.Linear(1, 24), nn.BatchNorm1d(24), nn.Linear(12, 3)
        self.second = nn.utils.parametrizations.weight_norm(nn.Linear(24, 24))
        self.both = nn.Linear(24, 24)
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2), self.norm.bias.data[0].fill_(-1e3)

    def forward(self, adjacency):
        x = self.second(self.norm(self.first(adjacency.sum(-1).reshape(-1, 1) / 4)).relu()).relu()
        a, b = (nn.functional.linear(x, half) for half in self.both.weight.chunk(2))
        return self.third(a * b).mean(0)


def sound(subject, folder, alist):
    if subject in ("module", "single file"):
        precisions = ["fp32", "fp16", "int8"][: 3 if subject == "module" else 1]
        export(
            Folded().eval(),
            [(own.adjacency(n),) for n in range(3, 12)],
            out=folder,
            precision=precisions,
            buckets=2,
            batch=2,
        )
        return
    stored = FORMATS / subject
    data = stored / stored_predictions(stored.name, stored.parent)["input"]
    data = write_bvh(folder.parent.with_name("clips") / "walk.bvh", 60).parent if stored.name == "motion" else data
    data = alist if data.name == "words.csv" else data
    export(stored / "model.kiln/checkpoint", data, out=folder, precision=STOCK[subject], budget=1, buckets=2, batch=2)


def changed(array, rng):
    """With one number changed; or None if the draw changed nothing."""
    flat, how = array.copy().reshape(-1), rng.choice(list(CHANGES))
    k, other = rng.integers(flat.size, size=2)
    with np.errstate(all="ignore"):
        flat[k : k + 1] = CHANGES[how](flat[k : k + 1], flat[other])
    return flat.reshape(array.shape) if flat[k] != array.flat[k] else None


def mutate(file, rng):
    """It gives the array's name. One in the shared file is changed there, and so for all buckets."""
    if file.suffix == ".safetensors":
        arrays = safetensors.numpy.load_file(file)
        reals = sorted(name for name, x in arrays.items() if x.dtype in (np.float32, np.int8) and x.size)
        if not reals or (new := changed(arrays[name := rng.choice(reals)], rng)) is None:
            return None
        safetensors.numpy.save_file(arrays | {name: new}, file)
        return name
    whole, model = onnx.load(file), onnx.load(file, load_external_data=False)
    kinds = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.INT8
    reals = [k for k, x in enumerate(model.graph.initializer) if x.data_type in kinds]
    sizes = np.array([np.prod(model.graph.initializer[k].dims) for k in reals]) ** 0.25
    tensor = model.graph.initializer[k := rng.choice(reals, p=sizes / sizes.sum())]
    if (new := changed(onnx.numpy_helper.to_array(whole.graph.initializer[k]), rng)) is None:
        return None
    if where := {entry.key: entry.value for entry in tensor.external_data}:
        with file.with_name(where["location"]).open("r+b") as stream:
            stream.seek(int(where.get("offset", 0)))
            stream.write(new.tobytes())
    else:
        tensor.CopyFrom(onnx.numpy_helper.from_array(new, tensor.name))
        file.write_bytes(model.SerializeToString())
    return tensor.name


@pytest.mark.parametrize("subject", SUBJECTS)
def test_no_mutant_survives_and_its_weight_is_named(subject, tmp_path, alist, recwarn):
    sound(subject, bundle := tmp_path / "sound/b", alist)
    if single := subject == "single file":
        write_single_file(bundle, tmp_path / "sound/m.onnx", 8, 2, None, force=False)
    weights, tally = safetensors.numpy.load_file(bundle / "checkpoint/weights.safetensors"), Counter()
    for seed in range(FIRST_MUTANT, FIRST_MUTANT + MUTANTS):
        folder, rng, name = shutil.copytree(tmp_path / "sound", tmp_path / "mutant"), np.random.default_rng(seed), None
        while name is None:
            pattern = (
                "m.onnx"
                if single
                else rng.choice(["checkpoint/*.safetensors", "program/*.safetensors", *["onnx/*.onnx"] * 3])
            )
            files = sorted((folder if single else folder / "b").glob(pattern))
            name = mutate(file := files[rng.integers(len(files))], rng)
        edit_manifest(folder / "b/checkpoint")
        edit_manifest(folder / "b")
        result = verify(file, against=bundle, threads=1) if single else verify(folder / "b", threads=1)
        named = {failure.weight for failure in result.failures} - {None}
        assert not result.passed and named, f"seed {seed}: {name} in {file.name}"
        assert file.name != "weights.safetensors" or name in named
        tally["names a weight of the checkpoint" if named & weights.keys() else "names another array"] += 1
        shutil.rmtree(folder)
    print(subject, dict(tally))


def test_a_folded_weight_is_computed_again_and_not_just_hashed(tmp_path):
    """Even one who also mends the hashes among the origins does not get past it."""
    sound("single file", folder := tmp_path / "b", None)
    for result in verify(folder, threads=1).results:
        if result.status == "passed":
            assert set(result.weights.hashed) == {
                *(f"second.parametrizations.weight.original{k}" for k in (0, 1)),
                "both.bias",
            }
    weights = safetensors.numpy.load_file(file := folder / "checkpoint/weights.safetensors")
    weights["norm.running_var"][0] *= 1.001  # Of the unit that never wakes.
    safetensors.numpy.save_file(weights, file)
    origins = json.loads((folder / "origins.json").read_text())
    del origins["files"]["checkpoint/weights.safetensors"]["arrays"]["norm.running_var"]
    (folder / "origins.json").write_text(json.dumps(origins))
    edit_manifest(folder / "checkpoint")
    edit_manifest(folder)
    for backend in ("native-cpu", "onnxruntime-cpu"):
        [failure, *_] = verify(folder, backend, threads=1).failures
        assert "norm.running_var" in failure.message
        assert "wrong in 1 of the 24 numbers" in failure.message


def test_the_weight_is_named_within_a_joined_array(graph_bundle, copy):
    folder, weights = copy(graph_bundle), safetensors.numpy.load_file(graph_bundle / "checkpoint/weights.safetensors")
    number = weights["blocks.1.m2.0.weight"][5, 7]
    data = (file := folder / "onnx/weights.bin").read_bytes()
    file.write_bytes(data.replace(number.tobytes(), np.nextafter(number, 9).tobytes()))
    edit_manifest(folder)
    result = verify(folder, threads=1)
    assert {each.backend: each.status for each in result.results if each.status != "not run"} == {
        "native-cpu": "passed",
        "onnxruntime-cpu": "failed",
    }
    assert {failure.weight for failure in result.failures} == {"blocks.1.m2.0.weight"}


@pytest.mark.parametrize("part", ["onnx", "program", "encoding"])
def test_a_change_that_no_case_shows_to_anything_else_fails_too(graph_bundle, copy, part):
    folder = copy(graph_bundle)
    if part == "onnx":
        model = onnx.load(file := min(folder.glob("onnx/*.onnx")), load_external_data=False)
        next(node for node in model.graph.node if node.op_type == "Mul").input.reverse()
        file.write_bytes(model.SerializeToString())
    if part == "program":
        file = folder / "program/operators.json"
        file.write_text(file.read_text().replace('"scale": "1.0"', '"scale": "1.0000001"'))
    edit_manifest(folder, lambda manifest: part == "encoding" and manifest["codec"].update(column="other"))
    [failure] = set(verify(folder, threads=1).failures)
    assert "is not what export checked" in failure.message

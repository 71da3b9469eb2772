"""By default nothing of the user's items leaves with a bundle, or with the ONNX file that is made of it."""

import csv
import gzip
import json
import re
from base64 import b64decode

import numpy as np
import pytest

import own_modules as own
from graphkiln.export import export
from graphkiln.runtime import InputError, Word, verify
from graphkiln.runtime.backends.native.cpu.backend import NativeCpu
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.readers.uai import read_uai
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.factors.config import NeuralMaxProductConfig
from graphkiln.runtime.tasks.factors.map_codec import Familiar, MapCodec
from graphkiln.runtime.tasks.registry import TASKS
from graphkiln.train import train
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.data.digests import digests
from graphkiln.train.tasks.factors.any_model import AnyModelTask
from samples import random_line, write_bvh
from support import RELEASE, ROOT, random_graph, random_model, randomised, uai_text

PPGN = {"width": 4, "blocks": 1, "epochs": 1}
FGNN = {"width": 4, "layers": 1, "epochs": 1}
SMILES = [f"{a}C({b})C{c}" for a in ("FC(F)(F)", "N#CC", "OCCO") for b in ("Cl", "CCS") for c in ("c1ccncc1", "C(N)=O")]


def write_lines(file, lines):
    file.write_text("".join(json.dumps({"id": f"SECRET-{k}"} | line) + "\n" for k, line in enumerate(lines)))
    return file


def graphs(task, folder, rng):
    def line(k):
        n, classes = 5 + k % 3, task.endswith("classification")
        shape = {"graph": (), "node": (n,), "pair": (n, n)}[task.partition("-")[0]]
        target = (k + np.indices(shape).sum(axis=0)) % 2 if classes else rng.normal(size=shape)
        edges, features = random_graph(rng, n).edges.tolist(), rng.normal(size=(n, 2)).tolist()
        return {"num_nodes": n, "edges": edges, "node_features": features, "target": np.asarray(target).tolist()}

    return write_lines(folder / "data.jsonl", map(line, range(12))), PPGN


def molecules(task, folder, rng):
    values = np.arange(12) % 2 if task.endswith("classification") else rng.normal(size=12)
    with (file := folder / "data.csv").open("w") as stream:
        csv.writer(stream).writerows(
            [("id", "smiles", "y"), *zip((f"SECRET-{k}" for k in range(12)), SMILES, values, strict=True)]
        )
    return file, PPGN | {"targets": ["y"], "descriptors": 0}


def checkpoint_and_data(task, folder, cli):
    rng, stored = np.random.default_rng(7), RELEASE / task / "model.kiln/checkpoint"
    if task in ("ldpc", "decoder"):
        bits = 7 if task == "ldpc" else 96
        checkpoint = RELEASE / task / "model.kiln" if task == "ldpc" else ROOT / "artifacts/ldpc"
        return checkpoint, [Word(rng.normal(-4, 2.8, bits)) for _ in range(8)]
    if task == "map":
        lines = list(map(json.loads, (RELEASE / "map/chains.jsonl").read_text().splitlines()))
        own = (line | {"variable_features": rng.random((line["num_variables"], 2)).tolist()} for line in lines)
        return stored, write_lines(folder / "data.jsonl", own)
    if task in ("max-product", "graphical-model"):
        (file := folder / "data.uai").write_text(uai_text(random_model(rng, least_states=2)))
        if task == "graphical-model":
            untrained = AnyModelTask(NeuralMaxProductConfig(4, 2), MapCodec(Familiar(7, 5, 12)))
            write_checkpoint(Checkpoint(untrained, untrained.network()), folder / "c", force=False)
            return folder / "c", file
        assert cli("solve", file, "--fgnn", folder / "c", "--iterations", 1).status == 0
        return folder / "c", file
    if task == "motion":
        data, settings = write_bvh(folder / "clips/a.bvh", 60, phase=0.3).parent, FGNN | {"past": 5, "future": 2}
        settings |= {"windows_per_epoch": 32}
    elif task == "factor-graph":
        data, settings = write_lines(folder / "data.jsonl", (random_line(rng) for _ in range(12))), FGNN
    else:
        data, settings = (molecules if task.startswith("molecule") else graphs)(task, folder, rng)
    train(task, data, out=folder / "c", settings=settings)
    return folder / "c", data


def reals(value):
    """Those of an item or a label that are not round, and so tell it from any other."""
    found = np.array(re.findall(r"-?\d+\.\d{9,}", json.dumps(value)), float)
    return found[(np.abs(found) > 0.01) & (np.abs(found.round(4) - found) > 1e-6)]


def leaks(folder, records, codec):
    """Each file's bytes and text, unpacked, are searched for ids, SMILES, numbers and digests."""
    words = [b"SECRET", *(smiles.encode() for smiles in SMILES)]
    words += [digest.tobytes() for digest in digests(record.item for record in records)]
    rows = [reals(np.asarray(record.target).tolist()) for record in records]
    if codec.name != "max-product" and not getattr(getattr(codec, "source", None), "molecules", None):
        rows += [reals(codec.dump_item(record.item)) for record in records]
    numbers = np.unique(np.concatenate(rows))
    # Four bytes meet by chance, so a float32 counts together with its neighbour.
    words += [row[k : k + 2].astype("<f4").tobytes() for row in rows for k in range(min(8, len(row) - 1))]
    words += [number.tobytes() for number in numbers[:200]]
    found = set()
    for file in (file for file in folder.rglob("*") if file.is_file()):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        content += b"".join(b64decode(text) for text in re.findall(rb'"(?:learnt|tested)":"([^"]*)"', content))
        written = np.array(re.findall(rb"-?\d+\.\d{9,}", content), float)
        if any(word in content for word in words) or np.isin(written.round(11), numbers.round(11)).any():
            found.add(file.name)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("task", [task for task in TASKS if task != "tensors"])
def test_no_file_of_a_default_bundle_holds_any_of_the_users_items(task, cli, tmp_path):
    checkpoint, data = checkpoint_and_data(task, tmp_path, cli)
    export(checkpoint, data, out=(out := tmp_path / "out") / "b", buckets=1, batch=1)
    bundle = open_bundle(out / "b")
    assert read_checkpoint(out / "b").task.name == task
    if isinstance(data, list):
        records = [Record(word) for word in data]
    else:
        records = read_checkpoint(checkpoint).task.examples(data, ReadOptions(), 8)
    if task in ("molecule-classification", "graph-regression"):
        assert cli("onnx", out / "b", "--out", out / "one.onnx").status == 0
    if task == "max-product":  # Its items hold the network's own constant too, so the search is for the file's tables.
        records = [Record(records[0].item, np.concatenate([table.ravel() for table in read_uai(data).tables]))]
    assert leaks(out, records, bundle.codec) == set()
    assert all(case.invented for case in bundle.cases())
    assert not np.isin(digests(r.item for r in records), digests(case.item for case in bundle.cases())).any()


@pytest.mark.parametrize("count", [1, 6])
def test_nor_of_a_modules_examples(count, tmp_path):
    examples = [own.noisy(3 + k) for k in range(count)]
    for golden, found in (("generated", False), ("real", True)):
        export(randomised(own.Denoiser()), examples, out=tmp_path / golden, buckets=1, batch=1, golden=golden)
        stored = np.concatenate([x for case in open_bundle(tmp_path / golden).cases() for x in case.item.arrays], None)
        secret = np.concatenate([x for example in examples for x in (example[0], example[2])], None)
        assert np.isin(secret, stored).any() == found


@pytest.mark.parametrize("task", ["molecule-regression", "graph-classification"])
def test_the_search_finds_what_is_stored_on_request(task, cli, tmp_path):
    checkpoint, data = checkpoint_and_data(task, tmp_path, cli)
    export(checkpoint, data, out=tmp_path / "b", buckets=1, batch=1, golden="real")
    own = read_checkpoint(checkpoint).task
    assert leaks(tmp_path / "b", records := own.examples(data, ReadOptions(), 0), own.codec) == {"golden.jsonl.gz"}
    assert leaks(checkpoint, records, own.codec) == {"splits.json"}


@pytest.mark.filterwarnings("ignore:native-cpu only emulates")
def test_a_precision_that_passed_on_labels_passes_without_them(graph_file, tmp_path, monkeypatch):
    """Its outputs are a tenth too large: no decision changes, but agreement alone would refuse it."""
    train("graph-classification", graph_file, out=tmp_path / "c", settings={"width": 16, "blocks": 1, "epochs": 30})
    honest = NativeCpu.answer

    def rounding_by(factor):
        def answer(self, items):
            return [factor ** (self.precision == "bf16") * x for x in honest(self, items)]

        monkeypatch.setattr(NativeCpu, "answer", answer)

    rounding_by(1.1)
    reports = export(tmp_path / "c", graph_file, out=tmp_path / "b", precision="bf16", buckets=1, batch=1)
    assert (reports[-1].backend, reports[-1].passed, reports[-1].criterion[:10]) == ("native-cpu", True, "task error")
    [result] = verify(tmp_path / "b", "native-cpu").results
    assert result.passed and result.mean_error > 0.02
    with pytest.raises(InputError, match="no labels to check a smaller one on; pass --data"):
        verify(tmp_path / "b", "native-cpu", budget=0.001)
    rounding_by(1.3)
    assert "at export it was" in verify(tmp_path / "b", "native-cpu").failures[0].message

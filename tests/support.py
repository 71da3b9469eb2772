"""Seeded inputs and small networks that the tests share."""

import dataclasses
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from graphkiln.runtime import Graph
from graphkiln.runtime.backends.native import library
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.items.graph import EDGE_PARTS, NODE_PARTS
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.items.word import OneRound, Word
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.manifest import SEAL, seal_of, sha256
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import RegressionCodec, Target
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.tasks.decoding.objective import MixedData
from graphkiln.train.tasks.decoding.sum_product_task import SumProductTask
from graphkiln.train.tasks.graphs.classification import ClassificationTask

ROOT = Path(__file__).parent.parent
FORMATS = ROOT / "tests/formats"
RELEASE = FORMATS / "772a917"  # Written by that commit, through formats/record.py.
# `make test-long` runs the checks that CI keeps short at their full length.
LONG = bool(os.environ.get("GRAPHKILN_LONG"))
FIRST_MUTANT = int(os.environ.get("GRAPHKILN_FIRST_MUTANT", "0"))
long_only = pytest.mark.skipif(not LONG, reason="it is left to `make test-long`")

# The (7, 4) Hamming code, with a fourth check that is the sum of the first two.
HAMMING = """7 4
3 4
3 2 3 3 2 2 1
4 4 4 4
1 2 3
1 2 0
1 3 4
2 3 4
1 4
2 4
3
1 2 3 5
1 2 4 6
1 3 4 7
3 4 5 6
"""


def real_data(name):
    if not os.environ.get("GRAPHKILN_DATA"):
        pytest.skip("needs the real data sets: set GRAPHKILN_DATA to their folder")
    return Path(os.environ["GRAPHKILN_DATA"], name)


def stored_predictions(task, release=RELEASE):
    """The input file and the flags of the release's `predict --json`, and its answers on each backend."""
    return json.loads((release / task / "predict.json").read_text())


def assert_same_answers(found, expected):
    """Fields, their order and all decisions are equal; real numbers differ only as fp32 does between CPUs."""

    def split(answers):
        reals = []
        return json.dumps(json.loads(json.dumps(answers), parse_float=lambda text: reals.append(float(text)))), reals

    (our_rest, ours), (their_rest, theirs) = split(found), split(expected)
    assert our_rest == their_rest
    assert theirs
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def random_graph(rng, n=None, labels=3, density=None, loops=False, features=False):
    n = n or int(rng.integers(1, 10))
    edges = np.argwhere(np.triu(rng.random((n, n)) < (density or rng.uniform(0.1, 0.7)), k=0 if loops else 1))
    parts = {"node_labels": rng.integers(0, labels, n)} if labels else {}
    if features:
        parts |= {
            "node_features": rng.integers(0, 3, (n, 2)),
            "edge_labels": rng.integers(1, 3, len(edges)),
            "edge_features": rng.integers(0, 2, len(edges)) * 1.5,
        }
    return Graph(n, edges, **parts)


def random_fields(rng, kinds):
    """Edges are listed twice and both ways, with loops; labels and features follow them."""
    n = int(rng.integers(1, 12))
    edges = rng.integers(0, n, (int(rng.integers(1, 2 * n + 1)), 2))
    same = edges.min(axis=1) * n + edges.max(axis=1)
    labels = np.array(["C", "Cl", "é", "7"] if "text" in kinds else [-3, 0, 7, 2**31 - 1])
    parts = {
        "node_labels": labels[rng.integers(0, 4, n)],
        "node_features": rng.integers(-1, 2, (n, 2)) * 0.5,
        "edge_labels": same % 3,
        "edge_features": np.sin(same).round(),
        "positions": rng.integers(-8, 8, (n, 3)) / 4,
    }
    return n, {"edges": edges} | {name: part for name, part in parts.items() if name in kinds}


def random_kinds(rng):
    return [name for name in (*NODE_PARTS, *EDGE_PARTS, "text") if rng.random() < 0.5]


def random_regression(seed, rounds=0):
    rng = np.random.default_rng(seed)
    kinds = random_kinds(rng)
    graphs = [Graph(n, **parts) for n, parts in (random_fields(rng, kinds) for _ in range(12))]
    encoding = dataclasses.replace(GraphEncoding.fit(graphs, ("paper", "authors")[seed % 2]), degrees=seed % 3 * 2)
    per_label = tuple(rng.normal(size=max(1, len(encoding.node_labels)))) if seed % 4 else ()
    codec = RegressionCodec(encoding, rounds, (Target("a", 2, 3, per_label=per_label), Target("b", -1, 0.5)))
    return codec, graphs, codec.host_path({"nodes": 12})


def ring(n, labels=None):
    return Graph(n, [(i, (i + 1) % n) for i in range(n)], labels)


def labelled_records(count=40, seed=0):
    """Class 1 is a ring, with few colours; class -1 is a random graph, with many."""
    rng, records = np.random.default_rng(seed), []
    for k in range(count):
        n = int(rng.integers(6, 25))
        records.append(Record(ring(n, [k % 3] * n), 1) if k % 2 else Record(random_graph(rng, n, density=0.15), -1))
    return records


def randomised(network, seed=0):
    """Every weight is moved off its initial value. Zero biases would hide a missing mask."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in network.parameters():
            scale = 0.2 if weight.ndim <= 1 else 0.8 / weight.shape[-1] ** 0.5
            weight.copy_(scale * torch.randn(weight.shape, generator=generator))
        for module in network.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight += 1
    return network.eval()


def random_classifier(graphs, style="paper", seed=0, **config):
    task = ClassificationTask(PPGNConfig(**config), GraphEncoding.fit(graphs, style), (-1, 1))
    return Checkpoint(task, randomised(task.network(), seed))


# Between them they have the usual options, and widths that fit no tile.
AWKWARD_PPGNS = [
    {"width": (5, 33, 16), "depth": 1},
    {"width": 47, "head": "mlp", "head_widths": (9, 3), "relu_after_m4": True, "style": "authors"},
    {"width": 18, "pooling": "sum", "sum_scale": 0.1, "depth": 3},
    {"width": 12, "pooling": "mean", "normalise": True, "epsilon": 0.01, "lone_nodes": True},
    {"width": 8, "radial_basis": 5, "sum_scale": 0.1},
]


def awkward_ppgn(config, sizes):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, n, loops=True, features=True, density=3 / n) for n in sizes]
    if "radial_basis" in config:
        graphs = [dataclasses.replace(g, positions=rng.normal(size=(g.num_nodes, 3))) for g in graphs]
    return random_classifier(graphs, **config), graphs


def awkward_decoder(rounds=4):
    """Checks of 1 to 23 bits, bits in 0 to 9 checks, widths that fit no vector; and words of every kind."""
    rng = np.random.default_rng(0)
    checks = [(0, *(1 + rng.permutation(35)[: size - 1]).tolist()) for size in (1, 2, 3, 3, 4, 5, 7, 9, 23)]
    task = SumProductTask(DecoderConfig(rounds, 19, 3), MixedData(), Code(37, tuple(checks)))
    network, llr = randomised(task.network()), rng.normal(-2, 2, (9, 37))
    llr[1], llr[2], llr[3], llr[4] = (8 * llr[1]).round(), np.sign(llr[2]), -abs(llr[3]), 0
    llr[5, 1:4], llr[6, 2:6], llr[7, 5:9], llr[8] = (np.inf, -np.inf, 1e9), (30, -30, 30, 0), 0, 1e-6 * llr[8]
    messages = rng.normal(0, 6, task.code.tanner.slots).astype(np.float32)
    return Checkpoint(task, network), [*map(Word, llr), OneRound(llr[0], messages, rounds), Word(-llr[0])]


def without_the_library(monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    library.library.cache_clear()


def edit_manifest(folder, change=lambda manifest: None):
    """Change a manifest, and make every hash in it valid again."""
    file = folder / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["files"] = {name: sha256(folder / name) for name in manifest["files"] if (folder / name).exists()}
    change(manifest)
    file.write_text(json.dumps(manifest | {SEAL: seal_of(manifest)}))


def without_origins(folder):
    """As a bundle from before the exact check, so that only its cases can catch a fault."""
    (folder / "origins.json").unlink(missing_ok=True)


def edit_onnx(folder, pattern, change):
    """Change the graphs of a bundle's matching files, which then hold their own weights. It loses its origins."""
    without_origins(folder)
    files = list(folder.glob(f"onnx/{pattern}.onnx"))
    assert files
    for file in files:
        model = onnx.load(file)
        change(model.graph)
        file.write_bytes(model.SerializeToString())


def weight_of(graph, shape, which=0):
    return [tensor for tensor in graph.initializer if list(tensor.dims) in (shape, [*shape, 1, 1])][which]


def authors_weights(channels, widths, depth, head):
    shapes = {}
    for i, (a, b) in enumerate(zip((channels, *widths), widths, strict=False)):
        shapes |= {f"reg_blocks.{i}.mlp{m}.convs.{j}": (b, b if j else a, 1, 1) for m in (1, 2) for j in range(depth)}
        shapes[f"reg_blocks.{i}.skip.conv"] = (b, a + b, 1, 1)
    shapes |= {f"fc_layers.{k}.fc": shape for k, shape in enumerate(head)}
    return {
        f"{name}.{part}": torch.ones(s if part == "weight" else s[0])
        for name, s in shapes.items()
        for part in ("weight", "bias")
    }


def random_model(rng, cycles=0, zeros=0.0, ties=False, least_states=1):
    """A higher-order tree of three factors, an isolated variable and unary factors; then factors that close cycles."""
    scopes, n = [], 1
    for arity in rng.permutation([2, 3, 3]):
        scopes.append(tuple(rng.permutation([rng.integers(n), *range(n, n + arity - 1)]).tolist()))
        n += arity - 1
    scopes += [tuple(rng.permutation(n)[: rng.integers(2, 4)].tolist()) for _ in range(cycles)]
    scopes += [(i,) for i in range(1, n + 1)]
    cardinalities, tables = tuple(rng.integers(least_states, 4, n + 1).tolist()), []
    for scope in scopes:
        shape = [cardinalities[i] for i in scope]
        table = rng.integers(0, 2, shape) if ties else rng.normal(size=shape)
        tables.append(np.where(rng.random(shape) < zeros * (len(scope) > 1), -np.inf, table))
    return GraphicalModel(cardinalities, tuple(scopes), tuple(tables))


def best_by_brute_force(model, evidence):
    choices = [[evidence[i]] if i in evidence else range(k) for i, k in enumerate(model.cardinalities)]
    return max(
        (sum(table[tuple(x[i] for i in scope)] for scope, table in zip(model.scopes, model.tables, strict=True)), x)
        for x in itertools.product(*choices)
    )


def plain_max_product(model, iterations):
    """Each iteration's beliefs, from loops over every edge and table entry."""
    unary, model = model.reduced({})
    sent = {(c, i): np.zeros(len(unary[i])) for c, scope in enumerate(model.scopes) for i in scope}
    for _ in range(iterations):
        arriving = {(c, i): unary[i] + sum(m for (d, j), m in sent.items() if j == i and d != c) for c, i in sent}
        sent = {edge: np.full_like(m, -np.inf) for edge, m in sent.items()}
        for c, (scope, table) in enumerate(zip(model.scopes, model.tables, strict=True)):
            for x in np.ndindex(table.shape):
                for i, state in zip(scope, x, strict=True):
                    value = table[x] + sum(arriving[c, j][s] for j, s in zip(scope, x, strict=True) if j != i)
                    sent[c, i][state] = max(sent[c, i][state], value)
        yield [own + sum(m for (_, j), m in sent.items() if j == i) for i, own in enumerate(unary)]


def uai_text(model):
    parts = ["MARKOV", len(model.cardinalities), *model.cardinalities, len(model.scopes)]
    parts += [value for scope in model.scopes for value in (len(scope), *scope)]
    return " ".join(map(str, parts + [v for t in model.tables for v in (t.size, *np.exp(t).ravel().tolist())]))


def fork_while_busy(bundle, backend, engine_dir=""):
    """Children use the parent's model, or failing that one of their own; then they close it and exit as usual."""
    program = """
import os, sys, threading
import numpy as np
from graphkiln.runtime import BackendUnavailable, load
from graphkiln.runtime.backends.onnxruntime import cpu as onnxruntime_cpu
from graphkiln.runtime.store.bundle import open_bundle

onnxruntime_cpu._WORTH_SHARING = 0  # Or so small a network would get no thread pool.
case = open_bundle(sys.argv[1]).cases()[0]
opened = lambda: load(sys.argv[1], sys.argv[2], threads=2, engine_dir=sys.argv[3] or None)
model, stop = opened(), threading.Event()
model.predict([case.item])
def busy():
    while not stop.is_set():
        model.predict([case.item])
(thread := threading.Thread(target=busy)).start()
for _ in range(4):
    if not os.fork():
        try:
            found = model.predict([case.item])
        except BackendUnavailable as error:
            print("refused" if "fork" in str(error) else error, end=", ")
            found = opened().predict([case.item])
        model.close()
        print("answered" if np.allclose(found[0], case.expected, rtol=1e-3) else found)
        sys.exit()
    assert os.wait()[1] == 0
stop.set()
thread.join()
"""
    command = [sys.executable, "-c", program, bundle, backend, engine_dir]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)

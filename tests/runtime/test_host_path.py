"""The compiled host path against the NumPy one, on seeded random graphs: the same arrays, answers and errors."""

import dataclasses

import numpy as np
import pytest

from graphkiln.runtime import Graph, InputError, load
from graphkiln.runtime.backends.staging import Staging
from graphkiln.runtime.items import graph as graph_module
from graphkiln.runtime.store.bundle import Bucket
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.tensors import dims_of, pad
from support import random_fields, random_graph, random_kinds, random_regression, ring

pytestmark = pytest.mark.kernels

SPELLINGS = [
    lambda x: x,
    lambda x: x.tolist(),
    lambda x: tuple(map(tuple, x.tolist())) if x.ndim == 2 else tuple(x.tolist()),
    lambda x: np.asfortranarray(x),
    lambda x: np.repeat(x, 2, axis=0)[::2],
    lambda x: x.astype({"i": np.int32, "f": np.float32}.get(x.dtype.kind, x.dtype)),
]
ODDITIES = [
    lambda x: x.astype(x.dtype.newbyteorder()),
    lambda x: x[:-1],
    lambda x: x[..., None],
    lambda x: x.astype(object),
    lambda x: [*x.tolist()[:-1], None],
    lambda x: [*x.tolist()[:-1], [2**70, True]],
    lambda x: x if x.dtype.kind == "U" else x * 1e39,
    lambda x: x if x.dtype.kind == "U" else x - 1,
    lambda x: x if x.dtype.kind == "U" else x.astype(np.uint8),
    lambda x: x[::-1],
]


def outcome(make):
    try:
        graph = make()
    except InputError as error:
        return str(error)
    arrays = {"edges": graph.edges} | graph_module.parts_of(graph)
    return {name: (x.dtype, x.shape, x.flags.writeable, x.tolist()) for name, x in arrays.items()}


def test_a_graph_is_made_alike_from_any_spelling_and_refused_in_the_same_words(monkeypatch):
    rng, host, refused = np.random.default_rng(0), graph_module.HOST, 0
    for trial in range(1500):
        n, parts = random_fields(rng, random_kinds(rng))
        odd = rng.choice(list(parts)) if trial % 2 else None
        given = {name: rng.choice(ODDITIES if name == odd else SPELLINGS)(part) for name, part in parts.items()}
        monkeypatch.setattr(graph_module, "HOST", None)
        expected = outcome(lambda: Graph(n, **given))  # noqa: B023
        refused += isinstance(expected, str)
        monkeypatch.setattr(graph_module, "HOST", host)
        with monkeypatch.context() as patch:
            if not odd:
                patch.setattr(graph_module, "arrays", None)  # The compiled path must do it all.
            assert outcome(lambda: Graph(n, **given)) == expected  # noqa: B023
    assert refused > 200


def placed(codec, host, bucket, graphs):
    staging, answers = Staging(codec, bucket), np.empty((len(graphs), 2))
    buffer = np.full(staging.size, 0xFF, np.uint8)
    described = host.describe([(bucket.batch, bucket.dims, [slot.offset for slot in staging.slots.values()])])
    sizes = [host.place(graph, described, buffer, k, answers, k)[1:] for k, graph in enumerate(graphs)]
    return staging.views(buffer), [dict(zip(host.axes(bucket.dims), each, strict=True)) for each in sizes], answers


@pytest.mark.parametrize("seed", range(40))
def test_a_bucket_gets_the_same_bits_and_the_answers_agree(seed):
    codec, graphs, host = random_regression(seed)
    layout, encoded = codec.forms["dense"], list(map(codec.encode, graphs))
    bucket = Bucket("dense", 13, {"rows0": 50, "nodes": 12}, 0)
    views, sizes, answers = placed(codec, host, bucket, graphs)
    assert sizes == [dims_of(layout, item) for item in encoded]
    for name, expected in pad(layout, encoded, bucket.dims, 13).items():
        np.testing.assert_array_equal(views[name], expected, name)

    raw = np.random.default_rng(seed).normal(size=(12, 2)).astype(np.float32)
    assert host.finish(raw, answers, 0)
    expected = [codec.finish(graph, {}, row) for graph, row in zip(graphs, raw, strict=True)]
    np.testing.assert_allclose(answers, expected, rtol=0, atol=1e-13)
    assert not host.finish(raw + np.float32("inf"), answers, 0)


@pytest.mark.parametrize("seed", range(10))
def test_the_colours_are_the_same_classes(seed):
    codec, graphs, host = random_regression(seed, rounds=3)
    bucket = Bucket("colour", 12, {"rows0": 50, "nodes": 12, "rows1": 144, "rows2": 144, "rows3": 144}, 0)
    views, sizes, _ = placed(codec, host, bucket, graphs)
    for k, graph in enumerate(graphs):
        theirs, n = codec.convert(codec.encode(graph), "colour"), graph.num_nodes
        assert sizes[k] == dims_of(codec.forms["colour"], theirs)
        for t in (1, 2):
            index, (i, j, parent) = views[f"index{t}"][k, :n, :n], views[f"pick{t}"][k, : sizes[k][f"rows{t}"]].T
            same = theirs[f"index{t}"][i, j]
            np.testing.assert_array_equal(same[index], theirs[f"index{t}"])
            np.testing.assert_array_equal(views[f"size{t}"][k, : len(i)], theirs[f"size{t}"][same])
            np.testing.assert_array_equal(parent, views[f"index{t - 1}"][k, i, j])


@pytest.mark.parametrize("backend", ["native-cpu", "onnxruntime-cpu"])
def test_predict_needs_no_numpy_encoder_and_without_a_compiler_gives_the_same(graph_bundle, backend, monkeypatch):
    graphs = [random_graph(np.random.default_rng(k), n, loops=True) for k, n in enumerate([1, 30, *[9] * 9])]
    graphs += [ring(n, [1] * n) for n in (8, 20, 20, 20, 20)]
    wrong = [ring(31, [0] * 31), ring(3), ring(3, [0, 1, 9]), ring(3, ["0", "1", "x"]), "CCO", None]
    wrong += [Graph(2, [(0, 1)], [0, 0], **{name: [1] * (1 + ("node" in name or "pos" in name))}) for name in (
        "node_features", "edge_labels", "edge_features", "positions")]  # fmt: skip

    def errors(model):
        for item in wrong:
            with pytest.raises(InputError) as caught:
                model.predict([graphs[0], item])
            yield str(caught.value)

    with monkeypatch.context() as patch:
        patch.setattr(graph_module, "HOST", None)
        with load(graph_bundle, backend) as model:
            expected, messages = model.predict(graphs), list(errors(model))
    with load(graph_bundle, backend) as model:
        assert list(errors(model)) == messages
        monkeypatch.setattr(GraphEncoding, "encode", None)
        as_text = [dataclasses.replace(graph, node_labels=graph.node_labels.astype(str)) for graph in graphs]
        for found in (model.predict(graphs), model.predict(iter(as_text)), [model.predict([g])[0] for g in graphs]):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())

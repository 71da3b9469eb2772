import itertools
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graphkiln.export import export
from graphkiln.runtime import Graph, GraphkilnWarning, InputError, Word, load
from graphkiln.runtime.backends.routing import Forms, Router
from graphkiln.runtime.items.graph import select_nodes
from graphkiln.runtime.model import stream
from graphkiln.runtime.parity.serving import open_backend
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.bundle import Bucket, open_bundle
from graphkiln.runtime.tasks.tensors import dims_of, pad
from graphkiln.train.checkpoint import read_checkpoint, write_checkpoint
from graphkiln.train.original import Original
from support import random_classifier, random_graph, ring


def assert_close(outputs, expected):
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("backend", ["onnxruntime-cpu", "native-cpu"])
def test_answers_come_in_input_order_whatever_the_batch_mates_and_node_order(graph_bundle, backend):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, int(rng.integers(1, 31)), loops=True) for _ in range(30)]
    graphs = rng.permutation(graphs + [ring(n, [1] * n) for n in range(3, 30)] * 2).tolist()
    original = Original(read_checkpoint(graph_bundle))
    with load(graph_bundle, backend, threads=1) as model:
        together = model.predict(graphs)
        relabelled = model.predict(select_nodes(g, rng.permutation(g.num_nodes)) for g in graphs)
        for k, graph in enumerate(graphs):
            for outputs in (together[k], relabelled[k], model.predict([graph])[0]):
                assert_close(outputs, original(graph))


def test_no_bucket_and_nothing_in_the_padding_changes_an_answer(graph_bundle):
    rng, bundle = np.random.default_rng(1), open_bundle(graph_bundle)
    backend, codec = open_backend(bundle, "onnxruntime-cpu", None, 1), bundle.codec
    original, used = Original(read_checkpoint(graph_bundle)), set()
    for graph in (Graph(1, node_labels=[2]), Graph(2, node_labels=[0, 0]), ring(5, [1] * 5), random_graph(rng, 6)):
        for bucket in bundle.manifest.buckets:
            layout, tensors = codec.forms[bucket.form], codec.convert(codec.encode(graph), bucket.form)
            if not bucket.holds(dims_of(layout, tensors)):
                continue
            feeds = pad(layout, [tensors], bucket.dims, bucket.batch)
            real = pad(layout, [{k: np.ones_like(v) for k, v in tensors.items()}], bucket.dims, bucket.batch)
            for name, array in feeds.items():
                if not name.startswith(("node_mask", "size")):
                    junk = (
                        np.nan if array.dtype.kind == "f" else rng.integers(0, min(bucket.dims.values()), array.shape)
                    )
                    feeds[name] = np.where(real[name], array, junk).astype(array.dtype)
            assert_close(backend.runner(bucket)(feeds)[0], original(graph))
            used.add(bucket)
    assert used == set(bundle.manifest.buckets)
    assert {(b.form, b.batch) for b in used} == {("dense", 1), ("dense", 4), ("colour", 1), ("colour", 4)}


def test_an_item_goes_to_the_cheapest_bucket_that_holds_all_its_dimensions(graph_bundle):
    def colour(rows2):
        return Bucket("colour", 1, {"rows0": 9, "nodes": 12, "rows1": 99, "rows2": rows2}, 0)

    dense, batched = (Bucket("dense", batch, {"rows0": 9, "nodes": 12}, 0) for batch in (1, 4))
    codec, router = open_bundle(graph_bundle).codec, Router({dense: 30, batched: 60, colour(7): 21, colour(200): 31})
    graphs = ring(12, [0] * 12), random_graph(np.random.default_rng(0), 9)
    regular, irregular = (router.choose(Forms(codec, codec.encode(graph)), alone=False) for graph in graphs)
    assert (regular, irregular) == ((colour(7), batched), (dense, batched))
    assert list(router.runs([irregular] * 5)) == [(batched, [0, 1, 2, 3]), (dense, [4])]


def test_measured_times_overrule_the_estimated_costs(graph_bundle):
    backend = open_backend(open_bundle(graph_bundle), "onnxruntime-cpu", None, 1)
    dearest = max((bucket for bucket in backend.buckets if bucket.batch == 1), key=lambda bucket: bucket.cost)
    backend.route_by({bucket.name: 1.0 if bucket == dearest else 9.0 for bucket in backend.buckets})
    backend.answer([ring(3, [0] * 3)])
    assert [key for key in backend._opened if isinstance(key, Bucket)] == [dearest]


def test_opening_one_model_holds_up_no_other(graph_bundle):
    first, second = (open_backend(open_bundle(graph_bundle), "onnxruntime-cpu", None, 1) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        [found] = first.opened("slow", lambda: pool.submit(second.answer, [ring(3, [0] * 3)]).result(timeout=60))
    assert_close(found, first.answer([ring(3, [0] * 3)])[0])


def test_a_stream_reads_only_a_window_ahead(decoder_bundle):
    read = itertools.count()
    answers = stream(load(decoder_bundle), (Record(Word(np.ones(7)), id=k) for k in read))
    assert [record.id for record, _ in itertools.islice(answers, 600)] == list(range(600))
    assert next(read) == 1024


def test_the_last_bucket_holds_a_quarter_more_than_was_seen_and_a_larger_graph_is_refused(graph_bundle):
    with load(graph_bundle) as model:
        assert model.predict([random_graph(np.random.default_rng(0), 30, loops=True)]).shape == (1, 2)
        with pytest.raises(InputError, match=r"item 1: the item has 31 nodes, .* at most 30; .* --max-nodes"):
            model.predict([ring(3, [0] * 3), ring(31, [0] * 31)])


def test_no_items_give_no_rows_and_one_bare_item_is_refused(graph_bundle):
    with load(graph_bundle) as model:
        assert model.predict([]).shape == (0, 2)
        with pytest.raises(InputError, match=r"pass \[item\]"):
            model.predict(ring(3))


def test_a_decoder_answers_alike_for_every_codeword(decoder_bundle):
    llr, signs = np.random.default_rng(0).normal(-2, 2, 7), 1 - 2 * np.array([1, 1, 1, 0, 1, 0, 0])
    assert not open_bundle(decoder_bundle).codec.code.syndrome(signs < 0).any()
    with load(decoder_bundle) as model:
        zero, other = model.predict([Word(llr), Word(llr * signs)])
        assert_close(other, zero * signs)
        with pytest.raises(InputError, match="channel values or LLRs"):
            model.predict([llr])


def test_a_bundle_predicts_and_verifies_without_pytorch(bundle):
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnxscript", "onnx_ir", "scipy", "networkx"]))
import numpy as np
from graphkiln.runtime import load
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools.cli import main

case = open_bundle(sys.argv[1]).cases()[0]
np.testing.assert_allclose(load(sys.argv[1]).predict([case.item])[0], case.expected, rtol=1e-3)
assert main(["inspect", sys.argv[1]]) == 0
assert main(["evaluate", sys.argv[1]]) == 3
sys.exit(main(["verify", sys.argv[1]]))
"""
    done = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "parity passed" in done.stdout
    assert "pip install '.[train]'" in done.stderr


def test_another_numbering_of_labels_is_noticed_in_python_too(tmp_path):
    graphs = [ring(10, [0] * 9 + [k % 3]) for k in range(12)]
    write_checkpoint(random_classifier(graphs, width=4, blocks=1), tmp_path / "c", force=False)
    export(tmp_path / "c", graphs, out=tmp_path / "b", buckets=1, batch=1)
    with warnings.catch_warnings(action="error"):
        load(tmp_path / "b").predict(graphs)
    model = load(tmp_path / "b")
    with pytest.warns(GraphkilnWarning, match="may not mean what the model's do") as told:
        for _ in range(100):
            model.predict([ring(10, [2] * 10)])
    assert len(told) == 1

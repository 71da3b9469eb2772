"""The functions of graphkiln.h: Python's answers for what is right, and a status and a message for what is not."""

import json
import warnings

import numpy as np
import pytest

from graphkiln.export import pack
from graphkiln.runtime import FactorGraph, Graph, Word, load
from graphkiln.runtime.store.bundle import open_bundle
from sdk.api import LIBRARY, Failed, Model, call
from sdk.small_files import SEEDS, of_a_random_program
from support import FORMATS, RELEASE

pytestmark = pytest.mark.kernels

LATER = FORMATS / "9681b7c"
PPGN, FACTORS, DECODER = FORMATS / "3/ppgn.kiln", LATER / "factor-graph/model.kiln", LATER / "decoder/model.kiln"
PAPERS_DECODER, TENSORS = RELEASE / "ldpc/model.kiln", FORMATS / "packed-1/tensors.gk"


def golden_items(bundle):
    """As JSON values, and as Python's items."""
    opened = open_bundle(bundle)
    items = [case.item for case in opened.cases()][:40]
    return list(map(opened.codec.dump_item, items)), items


def rows_of(answers):
    return np.concatenate([np.reshape(each, (-1, np.shape(each)[-1])) for each in answers])


def shuffled(graph, rng):
    """Its edges are in another order, some are reversed, and some are listed twice."""
    order = rng.permutation(np.r_[0 : (m := len(graph["edges"])), 0 : m // 2])
    own = {name: np.array(x)[order] for name, x in graph.items() if name.startswith("edge") and m}
    return graph | own | {"edges": [rng.permutation(graph["edges"][k]) for k in order]}


@pytest.mark.parametrize(
    "bundle", [PPGN, RELEASE / "graph-regression/model.kiln", LATER / "node-classification/model.kiln"]
)
def test_graphs_get_pythons_bits_however_their_edges_are_listed(packed, bundle):
    (plain, items), rng = golden_items(bundle), np.random.default_rng(0)
    with Model(packed(bundle), threads=2) as model:
        found = model.graphs([shuffled(graph, rng) for graph in plain])
    np.testing.assert_array_equal(found, rows_of(load(bundle, "native-cpu").predict(items)))


def test_an_ensemble_gives_its_means_and_spreads(packed):
    plain, items = golden_items(bundle := LATER / "molecule-regression/model.kiln")
    with Model(packed(bundle)) as model, load(bundle, "native-cpu") as theirs:
        assert tuple(name.decode() for name in model.about.output_names[: model.about.outputs]) == theirs.targets
        assert theirs.targets[-1].endswith("_spread")
        np.testing.assert_allclose(model.graphs(plain), theirs.predict(items), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("bundle", [FACTORS, RELEASE / "max-product/model.kiln"])
def test_factor_graphs_get_pythons_bits(packed, bundle):
    plain, items = golden_items(bundle)
    with Model(packed(bundle)) as model:
        np.testing.assert_array_equal(model.factor_graphs(plain), rows_of(load(bundle, "native-cpu").predict(items)))


@pytest.mark.parametrize("bundle", [DECODER, PAPERS_DECODER])
def test_words_of_any_scale_get_pythons_bits(packed, bundle):
    with Model(packed(bundle)) as model, load(bundle, "native-cpu") as theirs, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scales = np.repeat([1, 3, 1e-3, 500, 1e9], 20)[:, None]
        llr = (np.random.default_rng(0).normal(-1.5, 1.5, (100, model.about.outputs)) * scales).astype(np.float32)
        llr[::7, 0], llr[::9, 1], llr[5] = -np.inf, 0, 0
        posterior, flags = model.decode(llr)
        np.testing.assert_array_equal(posterior, expected := theirs.predict(list(map(Word, llr))))
        np.testing.assert_array_equal(flags, theirs.is_codeword(expected))
        assert 0 < flags.sum() < 100


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_answers_as_numpy_does(seed, tmp_path):
    (file := tmp_path / "random.gk").write_bytes(of_a_random_program(seed))
    with Model(file, verify=1) as model:
        assert model.about.backend == b"native-cpu"


def test_it_describes_itself(packed):
    with Model(packed(PPGN)) as model:
        about, codec = model.about, open_bundle(PPGN).codec
        assert (about.takes, about.task, about.precision, about.passed_over) == (1, codec.name.encode(), b"fp32", None)
        facts = json.loads(about.json)
    assert (facts["node_labels"], facts["largest"]["nodes"]) == (
        [*codec.encoding.node_labels],
        open_bundle(PPGN).largest["nodes"],
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_nodes": 0}, "has 0 nodes, and the model needs at least 1"),
        ({"num_nodes": 2**63}, "holds at most .* larger --max-nodes"),
        ({"edges": [(0, 3)]}, r"the edge \(0, 3\) is out of range; a graph of 3 nodes numbers them 0 to 2"),
        ({"edges": [(-1, 0)]}, "out of range"),
        ({"node_labels": None}, "the model needs node_labels"),
        ({"node_labels": [0, 0, 77]}, "unknown node label 77; the model knows 0, 1"),
        ({"node_labels": ["0", "0", "%s%n"]}, "unknown node label %s%n"),
        ({"edge_labels": [5]}, "edge_labels, which the model never saw"),
        ({"node_features": np.ones((3, 2))}, "node_features, which the model never saw"),
        ({"positions": np.ones((3, 3))}, "positions, which the model never saw"),
    ],
)
def test_a_bad_graph_is_named_and_the_model_goes_on(packed, graph_bundle, change, message):
    good = {"num_nodes": 3, "edges": [(0, 1)], "node_labels": [0, 1, 1]}
    with Model(packed(graph_bundle)) as model:
        with pytest.raises(Failed, match=f"^2: item 1: .*{message}"):
            model.graphs([good, good | change])
        np.testing.assert_array_equal(model.graphs([good]), load(graph_bundle, "native-cpu").predict([Graph(**good)]))


def test_features_must_be_finite_and_agree_on_an_edge_that_is_listed_twice(packed):
    bundle = LATER / "molecule-regression/model.kiln"
    graph = next(g for g in golden_items(bundle)[0] if g["edges"])
    twice = {name: [*x, x[0]] for name, x in graph.items() if name.startswith("edge")}
    other = next(x for x in open_bundle(bundle).codec.encoding.edge_labels if x != graph["edge_labels"][0])
    with Model(packed(bundle)) as model:
        with pytest.raises(Failed, match=r"^2: item 0: node_features\[0, 0\] is nan"):
            model.graphs([graph | {"node_features": np.full(np.shape(graph["node_features"]), np.nan)}])
        with pytest.raises(Failed, match="is listed with different labels or features"):
            model.graphs([graph | twice | {"edge_labels": [*graph["edge_labels"], other]}])


def test_a_bad_factor_graph_is_named(packed):
    plain, items = golden_items(FACTORS)
    good, [name, *_] = plain[0], plain[0]["factors"]
    own = good["factors"][name]
    scopes = {"must list different variables": [0, 0], "from 0 to": [good["num_variables"]], "an arity of 0": []}
    wrong = {message: {name: own | {"scopes": [scope, *own["scopes"][1:]]}} for message, scope in scopes.items()}
    wrong |= {"unknown factor type 'odd'": {"odd": own}, "holds at most": {name: {"scopes": [[0]] * 99_999}}}
    with Model(packed(FACTORS)) as model:
        for message, factors in wrong.items():
            with pytest.raises(Failed, match=f"^2: item 0: .*{message}"):
                model.factor_graphs([good | {"factors": factors}])
        bare = good | {"factors": {}}
        np.testing.assert_array_equal(
            model.factor_graphs([bare]), load(FACTORS, "native-cpu").predict([FactorGraph(**bare)])[0]
        )
        needed = items[0].num_variables * model.about.outputs
        with pytest.raises(Failed, match=f"^2: the answers have {needed} values, and there is room for {needed - 1}"):
            model.factor_graphs([good], needed - 1)


@pytest.mark.parametrize("bundle", [DECODER, PAPERS_DECODER])
@pytest.mark.parametrize(("word", "message"), [([np.nan, 2], "bit 0 is NaN"), ([0, 1], "only 0s and 1s")])
def test_a_bad_word_is_named(packed, bundle, word, message):
    with Model(packed(bundle)) as model, pytest.raises(Failed, match=f"^2: (item|word) 1: .*{message}"):
        model.decode([np.resize(each, model.about.outputs) for each in ([-2, 3], word)])


@pytest.mark.parametrize(
    ("labels", "edges", "message"),
    [
        ([0, 3], [[0], [1]], "value 1 of labels is 3, and must be a whole number from 0 to 2"),
        ([0, 1], [[0], [2]], "value 1 of edge_index is 2, and must be a whole number from 0 to 1"),
        (np.float32([0, 0.5]), [[0], [1]], "is 0.5, and must be a whole number"),
        (np.float64([0, 1]), [[0], [1]], "no gk_type"),
        ([[0, 1]], [[0], [1]], "labels has 2 dimensions, and must have 1"),
        ([0, 1], [[0], [1], [1]], "dimension 0 of edge_index is 3 long, and must be 2"),
        ([0] * 99, [[0], [1]], "holds at most 5"),
    ],
)
def test_a_bad_tensor_is_named(labels, edges, message):
    with Model(TENSORS) as model, pytest.raises(Failed, match=f"^2: .*{message}"):
        model.tensors([labels, edges], ["float32"])


def test_too_little_room_is_refused_and_a_tensor_is_told_its_shape(packed):
    with (
        Model(packed(PPGN)) as model,
        pytest.raises(Failed, match=r"^2: the answers have \d+ values, and there is room for 1$"),
    ):
        model.graphs(golden_items(PPGN)[0][:2], room=1)
    with Model(TENSORS) as model:
        with pytest.raises(Failed, match="has 2 values, and there is room for 1"):
            model.tensors([[0, 1], [[0], [1]]], ["float32"], room=1)
        assert (model.outputs[0].dimensions, model.outputs[0].shape[0]) == (1, 2)
        with pytest.raises(Failed, match="holds reals; give it the type GK_FLOAT32"):
            model.tensors([[0, 1], [[0], [1]]], ["int64"])


def test_null_and_the_wrong_call_get_a_status(packed):
    with Model(packed(DECODER)) as model:
        with pytest.raises(Failed, match=r"^2: this is a decoder model; call gk_decode"):
            model.graphs([])
        wrong = {"gk_decode": (None, 1, None, None), "gk_describe": (None,)}
        for name, arguments in wrong.items():
            for handle in (model.handle, None):
                with pytest.raises(Failed, match=r"^2: .*NULL"):
                    call(name, handle, *arguments)
        call("gk_decode", model.handle, None, 0, None, None)
    assert LIBRARY.gk_open(None, None, None) == LIBRARY.gk_verify(None) == 2
    LIBRARY.gk_close(None)
    for options, message in (
        ({"backend": "tensorrt"}, "native-cpu or native-cuda"),
        ({"threads": -1}, "threads is -1"),
    ):
        with pytest.raises(Failed, match=f"^2: .*{message}"):
            Model(packed(DECODER), **options)


def test_an_answer_that_is_not_finite_is_a_failed_check(tmp_path):
    pack(bundle := LATER / "factor-graph/model.kiln", out=tmp_path / "m.gk")
    graph = golden_items(bundle)[0][0]
    huge = graph | {"variable_features": np.full(np.shape(graph["variable_features"]), 3e38)}
    with (
        Model(tmp_path / "m.gk") as model,
        pytest.raises(Failed, match=r"^1: item 0: the network gave NaN or infinity"),
    ):
        model.factor_graphs([huge])

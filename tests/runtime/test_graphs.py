from collections import namedtuple

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, TemporalData
from torch_geometric.transforms import ToDense, ToSparseTensor
from torch_geometric.utils import from_networkx, to_scipy_sparse_matrix

from graphkiln.runtime import Graph, InputError
from graphkiln.runtime.tasks.graphs.colours import colour
from graphkiln.runtime.tasks.graphs.convert import as_graph
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.scaling import Scaling
from support import random_graph

LABELLED = GraphEncoding(node_labels=(1, 4, 7))


def dense(encoding, graph):
    tensors = encoding.encode(as_graph(graph, encoding))
    return tensors["table"][tensors["index0"]]


def adjacency(graph):
    matrix = np.zeros((graph.num_nodes,) * 2)
    for u, v in graph.edges:
        matrix[u, v] = matrix[v, u] = 1
    return matrix


def test_an_edge_listed_twice_or_backwards_is_one_edge_and_a_loop_is_kept():
    graph = Graph(3, [(2, 1), (1, 2), (1, 2), (0, 0)], edge_labels=[5, 5, 5, 6])
    assert graph.edges.tolist() == [[0, 0], [1, 2]]
    assert graph.edge_labels.tolist() == [6, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_nodes": 0}, "at least 1"),
        ({"num_nodes": 10**9}, "limit"),
        ({"edges": [(0, 3)]}, r"\(0, 3\) is out of range"),
        ({"edges": [(0, -1)]}, "out of range"),
        ({"edges": [(0, 1.5)]}, "whole numbers"),
        ({"edges": [(0, 1, 2)]}, "pairs"),
        ({"edges": [(0, 1), (2,)]}, "differ in length"),
        ({"node_labels": [1, 2]}, "one label per node"),
        ({"node_features": [0, np.nan, 0]}, r"node_features\[1\] is nan"),
        ({"node_features": [0, 1e300, 0]}, "finite float32"),
        ({"edges": [(0, 1), (1, 0)], "edge_features": [1, 2]}, "different edge_features"),
    ],
)
def test_a_malformed_graph_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Graph(**{"num_nodes": 3} | arguments)


@pytest.mark.parametrize("seed", range(10))
def test_both_encodings_equal_their_definitions(seed):
    graph = random_graph(np.random.default_rng(seed), loops=True)
    a = adjacency(graph)
    one_hot = np.stack([np.diag(graph.node_labels == label) for label in range(3)], axis=-1)
    root = np.array([degree**-0.5 if degree else 0 for degree in a.sum(axis=1)])
    normalised = (root[:, None] * a * root)[..., None]

    np.testing.assert_array_equal(dense(GraphEncoding("paper", (0, 1, 2)), graph), np.dstack([a, one_hot]))
    authors = np.dstack([normalised, normalised + one_hot])
    np.testing.assert_allclose(dense(GraphEncoding("authors", (0, 1, 2)), graph), authors, atol=1e-15)


def test_features_are_standardised_and_stand_where_they_belong():
    encoding = GraphEncoding("paper", (), ("a", "b"), Scaling((1.0,), (2.0,)), Scaling((0.0,), (10.0,)))
    x = dense(encoding, Graph(3, [(1, 0)], node_features=[3, 5, 1], edge_labels=["b"], edge_features=[5]))
    assert x[1, 1].tolist() == [0, 1, 2, 0, 0, 0]
    assert x[0, 1].tolist() == x[1, 0].tolist() == [1, 0, 0, 0, 1, 0.5]
    assert not x[0, 2].any()


@pytest.mark.parametrize("style", ["paper", "authors"])
@pytest.mark.parametrize("features", [False, True])
def test_no_graph_needs_more_table_rows_than_the_last_bucket_has(style, features):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, loops=True, features=features) for _ in range(100)]
    encoding = GraphEncoding.fit(graphs, style)
    assert all(len(encoding.encode(g)["table"]) <= encoding.most_rows(g.num_nodes) for g in graphs)


def test_degrees_are_one_hot_on_the_diagonal_and_the_last_channel_takes_the_larger_ones():
    x = dense(GraphEncoding(degrees=3), Graph(5, [(0, 1), (0, 2), (0, 3)]))
    assert x[range(5), range(5), 2:].tolist() == [[0, 0, 1], [0, 1, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0]]
    assert x[..., 2:].sum() == 5


def test_labels_that_are_all_zero_mean_none():
    encoding = GraphEncoding.fit([Graph(2, [(0, 1)], [0, 0])])
    np.testing.assert_array_equal(dense(encoding, Graph(2, [(0, 1)], [0, 0])), dense(encoding, Graph(2, [(0, 1)])))


@pytest.mark.parametrize(
    ("encoding", "graph", "message"),
    [
        (LABELLED, Graph(1, node_labels=[2]), "unknown node label 2; the model knows 1, 4, 7"),
        (LABELLED, Graph(1), "needs node_labels"),
        (GraphEncoding(), Graph(1, node_labels=[2]), "never saw"),
        (GraphEncoding(), Graph(2, [(0, 1)], edge_features=[2]), "--ignore edge-features"),
        (GraphEncoding(), nx.DiGraph([(0, 1)]), "directed"),
        (GraphEncoding(), nx.MultiGraph([(0, 1)]), "multigraph"),
        (GraphEncoding(), nx.Graph([(0, 1, {"weight": 2})]), "never saw"),
        (GraphEncoding(), nx.Graph([(0, 1, {"colour": 2})]), "'colour' would be dropped"),
        (GraphEncoding(), nx.Graph([(0, 1, {"weight": 2}), (1, 2)]), "has no 'weight'"),
        (
            GraphEncoding(),
            Data(num_nodes=2, edge_index=torch.tensor([[0, 1], [1, 0]]), edge_weight=torch.ones(2) * 2),
            "never",
        ),
        (GraphEncoding(), Data(num_nodes=2, edge_index=torch.tensor([[0], [1]])), "ToUndirected"),
        (LABELLED, Data(x=torch.ones(2, 3)), "one-hot"),
        (LABELLED, Batch.from_data_list([Data(x=torch.eye(3))] * 2), "to_data_list"),
        (LABELLED, np.eye(3), "give a Graph"),
    ],
)
def test_what_would_be_dropped_or_guessed_is_refused(encoding, graph, message):
    with pytest.raises(InputError, match=message):
        dense(encoding, graph)


def test_networkx_and_geometric_graphs_encode_as_ours():
    named = nx.Graph([("a", "b"), ("b", "c", {"weight": 1})])
    nx.set_node_attributes(named, {"a": 7, "b": 1, "c": 4}, "label")
    index = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    expected = dense(LABELLED, Graph(3, [(0, 1), (1, 2)], [7, 1, 4]))
    for other in (named, Data(torch.eye(3)[[2, 0, 1]], index), Data(torch.tensor([[7], [1], [4]]), index)):
        np.testing.assert_array_equal(dense(LABELLED, other), expected)


@pytest.mark.parametrize("seed", range(20))
def test_colours_are_those_of_2_fwl_by_brute_force(seed):
    graph = random_graph(np.random.default_rng(seed), labels=2, loops=True)
    encoding, nodes = GraphEncoding(node_labels=(0, 1)), range(graph.num_nodes)
    x, tensors = dense(encoding, graph), colour(encoding.encode(graph), 4)
    exact = {(i, j): (i == j, *x[i, j]) for i in nodes for j in nodes}
    for t in range(4):
        both = {(colour, tensors[f"index{t}"][pair]) for pair, colour in exact.items()}
        assert len(both) == len(set(exact.values())) == len(np.unique(tensors[f"index{t}"]))
        names = {colour: k for k, colour in enumerate(set(exact.values()))}
        c = {pair: names[colour] for pair, colour in exact.items()}
        exact = {(i, j): (c[i, j], *sorted((c[i, k], c[k, j]) for k in nodes)) for i, j in c}
        assert tensors[f"size{t + 1}"].sum(axis=0).tolist() == [len(nodes), len(c) - len(nodes)]


def weighted_path():
    graph = nx.Graph([(0, 1, {"weight": 2.0}), (1, 2, {"weight": 3.0}), (2, 3, {"weight": 0.5})])
    nx.set_node_attributes(graph, dict(enumerate([7, 1, 4, 4])), "label")
    return graph


def pyg_path(**more):
    index = torch.tensor([[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]])
    return Data(torch.tensor([[7], [1], [4], [4]]), index, **more)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", ["edge_weight", "edge_attr", None])
@pytest.mark.parametrize(
    "transform",
    [
        ToSparseTensor(),
        ToSparseTensor(layout=torch.sparse_coo),
        ToSparseTensor(remove_edge_index=False),
        lambda data: ToDense()(Data(data.x, data.edge_index, data.get("edge_attr", data.edge_weight))),
        lambda data: Data(data.x, adj=to_scipy_sparse_matrix(data.edge_index, data.get("edge_attr", data.edge_weight))),
    ],
)
def test_an_adjacency_matrix_is_read_as_its_edges(transform, name):
    encoding = GraphEncoding(node_labels=(1, 4, 7), edge_features=Scaling.identity(1 if name else 0))
    data = pyg_path(**{name: torch.tensor([2, 2, 3, 3, 0.5, 0.5])} if name else {})
    expected = Graph(4, [(0, 1), (1, 2), (2, 3)], [7, 1, 4, 4], edge_features=[2, 3, 0.5] if name else None)
    np.testing.assert_array_equal(dense(encoding, transform(data)), dense(encoding, expected))


@pytest.mark.parametrize("edge_labels", [False, True])
def test_a_graph_means_the_same_after_from_networkx(edge_labels):
    graph = weighted_path()
    nx.set_node_attributes(graph, {k: [k, 1.5] for k in graph}, "features")
    nx.set_node_attributes(graph, {k: [k, 0, 1.0] for k in graph}, "position")
    if edge_labels:
        nx.set_edge_attributes(graph, dict(zip(graph.edges, "aba", strict=True)), "label")
    encoding = GraphEncoding.fit([graph])
    assert GraphEncoding.fit([from_networkx(graph)]) == encoding
    np.testing.assert_array_equal(dense(encoding, from_networkx(graph)), dense(encoding, graph))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (from_networkx(weighted_path()), "has edge_features, which the model never saw"),
        (pyg_path(edge_type=torch.zeros(6)), "'edge_type' would be dropped"),
        (pyg_path(colour=list("abcd")), "'colour' would be dropped"),
        (pyg_path(face=torch.tensor([[0], [1], [2]])), "'face' would be dropped"),
        (pyg_path(adj=torch.eye(4)), "adj and the graph's other edges differ"),
        (Data(adj=torch.eye(2), edge_label=torch.ones(2)), "may not be in the order of adj"),
        (Data(z=torch.tensor([1, 6]), num_nodes=2), "'z' would be dropped"),
        (Data(adj=torch.ones(2, 2, 3), num_nodes=2), r"adj has shape \(2, 2, 3\)"),
        (Data(adj=torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 0]])), "directed"),
        (ToDense(6)(pyg_path()), "would be dropped|must be"),
        (pyg_path(ring_index=torch.tensor([[0], [3]])), "'ring_index' would be dropped"),
        (Data(A=torch.ones(1, 4, 4), num_nodes=4), "'A' would be dropped"),
        (Data(edge_idx=pyg_path().edge_index, num_nodes=4), "'edge_idx' would be dropped"),
        (Data(links=pyg_path().edge_index, num_nodes=4), "edges may be in 'links'"),
        (Data(links=[(0, 1)], num_nodes=4), "edges may be in 'links'"),
        (Data(senders=torch.tensor([0, 1]), receivers=torch.tensor([1, 0]), num_nodes=4), "edges may be in 'senders'"),
        (Data(neighbours={0: [1]}, num_nodes=4), "edges may be in 'neighbours'"),
        (Data(graph=nx.path_graph(4), num_nodes=4), "edges may be in 'graph'"),
        (TemporalData(torch.tensor([0, 1]), torch.tensor([1, 0]), torch.tensor([5, 6])), "would be dropped"),
    ],
)
def test_structure_that_is_not_read_is_never_taken_for_none(data, message):
    with pytest.raises(InputError, match=message):
        dense(LABELLED, data)


def test_what_a_data_set_notes_beside_a_graph_is_passed_over():
    notes = {"y": torch.ones(4), "smiles": "CCCC", "idx": torch.tensor([3]), "train_mask": torch.ones(4), "label": 1}
    notes |= {"edge_count": torch.tensor([3]), "descriptors": torch.ones(1, 4), "source": {"page": 3}}
    np.testing.assert_array_equal(dense(LABELLED, pyg_path(**notes)), dense(LABELLED, pyg_path()))


def test_an_object_with_the_attributes_of_pyg_is_read_however_it_keeps_them():
    data = pyg_path()

    class Wrapper:
        def __init__(self):
            self._pairs = data.edge_index

        edge_index, x, num_nodes = property(lambda self: self._pairs), data.x, 4

    for other in (Wrapper(), namedtuple("Own", "edge_index x num_nodes")(data.edge_index, data.x, 4)):
        np.testing.assert_array_equal(dense(LABELLED, other), dense(LABELLED, data))


def test_two_spellings_of_a_node_label_are_one():
    graph = Graph(2, [(0, 1)], ["\u00e9", "e\u0301"])
    encoding = GraphEncoding.fit([graph])
    assert (encoding.node_labels, dense(encoding, graph)[..., 1].tolist()) == (("\u00e9",), [[1, 0], [0, 1]])

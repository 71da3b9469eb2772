import itertools
from collections import Counter

import networkx as nx
import numpy as np
import pytest

from graphkiln.runtime import Graph
from graphkiln.runtime.items.graph import select_nodes
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.tasks.graphs.expressiveness.polynomials import power_sums
from graphkiln.train.tasks.graphs.expressiveness.wl import TESTS, equivalence_classes
from support import ROOT, random_classifier, random_graph, real_data, ring

CELLS = list(itertools.product(range(4), repeat=2))
STEPS = {(0, 1), (0, 3), (1, 0), (3, 0), (1, 1), (3, 3)}
ROOK = nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4))
SHRIKHANDE = nx.Graph((a, b) for a in CELLS for b in CELLS if ((a[0] - b[0]) % 4, (a[1] - b[1]) % 4) in STEPS)
TRIANGLES = nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))


@pytest.fixture
def hierarchy(tmp_path):
    """Pairs that need 1-WL, 2-FWL and 3-FWL, and an isomorphic one."""
    shuffled = nx.Graph()
    shuffled.add_nodes_from([3, 8, 1, 0, 9, 2, 7, 5, 6, 4])
    shuffled.add_edges_from(nx.petersen_graph().edges)
    graphs = (
        nx.path_graph(4),
        nx.star_graph(3),
        nx.cycle_graph(6),
        TRIANGLES,
        ROOK,
        SHRIKHANDE,
        nx.petersen_graph(),
        shuffled,
    )
    (tmp_path / "pairs.g6").write_bytes(b"".join(nx.to_graph6_bytes(graph, header=False) for graph in graphs))
    return tmp_path / "pairs.g6"


def left(cli, file, test, *flags):
    found = cli("distinguish", file, "--test", test, *flags, "--json").json
    assert found["pairs"] - found["distinguished"] == len(found["undistinguished"])
    return found["undistinguished"]


@pytest.mark.parametrize(("test", "separated"), [("1-wl", 1), ("2-WL", 1), ("3-wl", 2), ("2-fwl", 2), ("3-fwl", 3)])
def test_the_tests_form_the_known_hierarchy(cli, hierarchy, test, separated):
    expected = [[k, k + 1] for k in range(2 * separated, 8, 2)]
    assert left(cli, hierarchy, test) == left(cli, hierarchy, test, "--all-pairs") == expected


@pytest.mark.parametrize(
    ("config", "separated"),
    [
        ({"product": False}, 0),
        ({"product": False, "linear": True}, 1),
        ({}, 2),
        ({"order": 3, "product": False}, 2),
        ({"order": 3}, 3),
    ],
    ids=["MLP", "LIN", "PPGN", "3-order network", "generalised product"],
)
def test_each_network_is_as_strong_as_its_theorem_says(cli, hierarchy, tmp_path, config, separated):
    write_checkpoint(
        random_classifier([ring(3)], width=8, blocks=2, pooling="mean", **config), tmp_path / "c", force=False
    )
    assert left(cli, hierarchy, tmp_path / "c") == [[k, k + 1] for k in range(2 * separated, 8, 2)]


def by_the_definition(graphs, test):
    """Equations 3 and 4 on tuples of Python values. Returns each graph's histogram."""
    k, folklore = TESTS[test]
    n = graphs[0].num_nodes
    edges = [{tuple(edge) for edge in graph.edges.tolist()} for graph in graphs]
    colours = {
        (g, t): (*graph.node_labels[list(t)], *((a == b, (min(a, b), max(a, b)) in edges[g]) for a in t for b in t))
        for g, graph in enumerate(graphs)
        for t in itertools.product(range(n), repeat=k)
    }
    for _ in range(n):
        names = {colour: number for number, colour in enumerate(set(colours.values()))}
        c = {key: names[colour] for key, colour in colours.items()}
        for g, t in c:
            swapped = [[c[g, (*t[:p], j, *t[p + 1 :])] for j in range(n)] for p in range(k)]
            if k == 1:
                swapped = [[c[g, (j,)] for j in range(n) if (min(*t, j), max(*t, j)) in edges[g]]]
            colours[g, t] = (
                c[g, t],
                *(sorted(zip(*swapped, strict=True)) if folklore else map(tuple, map(sorted, swapped))),
            )
    return [Counter(colour for (owner, _), colour in colours.items() if owner == g) for g in range(len(graphs))]


@pytest.mark.parametrize("test", TESTS)
def test_the_classes_are_those_of_the_definition(test):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, 6, labels=1 + k % 2, density=0.15, loops=k % 5 == 0) for k in range(12)]
    graphs += [ring(6, [0] * 6), Graph(6, list(TRIANGLES.edges), [0] * 6), select_nodes(graphs[1], rng.permutation(6))]
    histograms = by_the_definition(graphs, test)
    expected = {tuple(k for k, other in enumerate(histograms) if other == own) for own in histograms}
    assert set(map(tuple, equivalence_classes(graphs, test))) == expected


def test_proposition_1_power_sums_identify_a_multiset_of_vectors():
    vectors = list(itertools.product(range(-1, 3), repeat=2))
    multisets = list(itertools.combinations_with_replacement(vectors, 3))
    assert len({tuple(power_sums(rows).values()) for rows in multisets}) == len(multisets)
    assert len({tuple(power_sums(rows, degree=2).values()) for rows in multisets}) < len(multisets)
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = rng.integers(-9, 10, (rng.integers(1, 6), rng.integers(1, 4)))
        assert power_sums(x.tolist()) == power_sums(rng.permutation(x).tolist())


def test_an_odd_number_of_graphs_and_a_broken_line_are_refused(cli, tmp_path):
    for text, message in (("Bw\nBw\nBw\n", "--all-pairs"), ("Bw\nE?\n", "line 2"), ("My graphs\nBw\n", "line 1")):
        (tmp_path / "g.g6").write_text(text)
        result = cli("distinguish", tmp_path / "g.g6", "--test", "1-wl")
        assert (result.status, message in result.err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "test", "count"),
    [
        ("graph8c", "1-wl", 312),
        ("graph8c", "2-fwl", 0),
        ("graph8c", "3-wl", 0),
        ("sr251256", "2-fwl", 105),
        ("sr251256", "3-wl", 105),
    ],
)
def test_the_published_numbers_of_pairs_are_left(cli, name, test, count):
    assert len(left(cli, real_data(f"graphs/expressiveness/{name}.g6"), test, "--all-pairs")) == count


@pytest.mark.slow
def test_on_brec_2_fwl_separates_270_pairs_and_the_shipped_ppgn_at_least_250_of_them(cli):
    brec = real_data("graphs/expressiveness/brec.g6")
    by_test, by_network = (
        {first // 2 for first, _ in left(cli, brec, test)} for test in ("2-fwl", ROOT / "artifacts/brec")
    )
    assert by_test == {*range(110, 160), *range(320, 400)}
    assert by_test <= by_network
    assert len(by_network) <= 150

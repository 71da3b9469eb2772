import numpy as np
import pytest

from graphkiln.runtime import verify
from graphkiln.runtime.parity.check import check_parity
from graphkiln.runtime.parity.comparison import compare, measure_spread
from graphkiln.runtime.parity.serving import open_backend
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.golden import Case
from support import edit_manifest


@pytest.fixture
def codec(graph_bundle):
    return open_bundle(graph_bundle).codec


def test_errors_are_measured_against_the_spread_and_only_edge_cases_against_their_size(codec):
    real = [Case("", None, np.array([x, 0.0])) for x in (8.0, 12.0)]
    spread = measure_spread(codec, [*real, Case("", None, np.array([1e6, 0]), edge=True)])
    np.testing.assert_allclose(spread, [2, 0.05 * 52**0.5])
    for edge, error in ((False, 0.5), (True, 1e-3)):
        case = Case("", None, np.array([1000.0, 0]), edge=edge)
        assert compare(codec, spread, case, np.array([1001.0, 0])).worst == pytest.approx(error)
    assert compare(codec, spread, real[0], np.array([8, np.nan])).worst == np.inf


def test_an_output_in_small_units_is_not_lost_beside_one_in_large_units(codec):
    real = [Case("", None, np.array([500 + 100 * sign, 0.001 * sign])) for sign in (-1, 1)]
    assert compare(codec, measure_spread(codec, real), real[0], np.array([400, 0])).worst == pytest.approx(0.1)


@pytest.mark.parametrize(("margin", "flipped"), [(1e-5, 0), (1e-2, 1)])
def test_a_decision_may_differ_only_near_a_tie(codec, margin, flipped):
    case = Case("", None, np.array([margin, 0]))
    assert compare(codec, np.ones(2), case, np.array([0, margin])).flipped == flipped


def test_no_cases_fail(graph_bundle):
    report = check_parity(open_backend(open_bundle(graph_bundle), "onnxruntime-cpu", None, 1), [])
    assert not report.passed
    assert "nothing was compared" in report.failures[0].message


def test_slightly_wrong_weights_fail(bundle, copy):
    folder = copy(bundle)
    weights = np.fromfile(folder / "onnx/weights.bin", np.float32)
    np.where(np.abs(weights) > 1e-6, weights * np.float32(1.01), weights).tofile(folder / "onnx/weights.bin")
    edit_manifest(folder)
    assert verify(bundle, threads=1).passed
    assert not verify(folder, threads=1).passed


def test_the_golden_cases_stand_on_both_sides_of_each_node_limit(graph_bundle):
    bundle = open_bundle(graph_bundle)
    limits = {bucket.dims["nodes"] for bucket in bundle.manifest.buckets}
    edges = {case.name: case.item.num_nodes for case in bundle.cases() if case.edge}
    assert {1} | limits | {n + 1 for n in limits if n < max(limits)} <= set(edges.values())
    assert {"relabelled", "isolated nodes", "self-loop"} <= set(edges)

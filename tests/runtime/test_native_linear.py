"""native-cpu's linear layer against NumPy: its precisions, and the zeros that it skips."""

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag

from graphkiln.runtime.backends.native.cpu.machine import Machine
from graphkiln.runtime.program.operators import Input, Linear
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.tasks.tensors import TensorSpec

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["granted", "refused"])
def unit(request, kernels, monkeypatch):
    """The system may refuse the matrix unit of a CPU that has one."""
    if request.param == "refused":
        monkeypatch.setattr(kernels, "has_matrix_unit", lambda: 0)


def product(kernels, x, weight, precision="fp32"):
    """x times the transposed weights, and the share of the whole product's arithmetic that it took."""
    given, answer = (TensorSpec("float32", ("rows", width)) for width in weight.shape[::-1])
    layer = Linear(Input("x", given.type), weight.astype(np.float32), np.zeros(len(weight), np.float32), bulk=True)
    machine = Machine(kernels, Program(layer), {"x": given}, answer, precision, 2)
    return machine([{"x": x}])[0], machine.operations / (2 * len(x) * weight.size)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (7, 35, 17), (300, 401, 70), (49, 1100, 100)])
def test_a_lower_precision_rounds_exactly_as_stated(kernels, rows, inputs, outputs, unit):
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=(n, inputs)).astype(np.float32) for n in (rows, outputs))
    low, high = x.min(1, keepdims=True).clip(max=0), x.max(1, keepdims=True).clip(min=0)
    step, scale = (high - low) / 255, np.abs(weight).max(1, keepdims=True) / 63
    # An input on a tie may round either way, so none is left near one.
    levels = np.round((x - low) / step)
    x = np.where((x > low) & (x < high), low + step * (levels + 0.8 * ((x - low) / step - levels)), x).astype(
        np.float32
    )
    rounded = {
        "bf16": [torch.from_numpy(each).bfloat16().double().numpy() for each in (x, weight)],
        "int8": [low + step * levels, scale * np.round(weight / scale)],
    }
    for precision, (a, b) in rounded.items():
        np.testing.assert_allclose(product(kernels, x, weight, precision)[0], a @ b.T, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15), ("int8", 0.6)])
@pytest.mark.parametrize(("members", "inputs", "outputs", "most"), [(5, 64, 48, 0.2), (8, 45, 21, 0.5)])
def test_a_block_diagonal_layer_costs_only_its_blocks(kernels, precision, tolerance, members, inputs, outputs, most):
    rng = np.random.default_rng(0)
    weight, x = block_diag(*rng.normal(size=(members, outputs, inputs))), rng.normal(size=(41, members * inputs))
    found, share = product(kernels, x, weight, precision)
    np.testing.assert_allclose(found, x @ weight.T, rtol=0, atol=tolerance)
    assert 1 / members <= share <= most


def test_outputs_without_weights_cost_nothing(kernels):
    weight, x = np.zeros((100, 90)), np.arange(8 * 90.0).reshape(8, 90)
    assert not any(np.any(each) for each in product(kernels, x, weight))
    weight[99, 89] = 2
    np.testing.assert_array_equal(product(kernels, x, weight)[0], x @ weight.T)


def test_inputs_that_are_zero_in_neighbouring_rows_are_skipped(kernels):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(75, 203)), rng.normal(size=(700, 203)).clip(min=0)
    x[:, ::2], x[30:60] = 0, 0
    found, share = product(kernels, x, weight)
    np.testing.assert_allclose(found, x @ weight.T, rtol=0, atol=1e-4)
    assert 0.4 < share < 0.5


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_a_nan_reaches_the_outputs_that_it_belongs_to_and_no_others(kernels, precision):
    weight, x = np.ones((40, 300)), np.zeros((20, 300))
    weight[3, 7] = x[11, 290] = np.nan
    np.testing.assert_array_equal(product(kernels, x, weight, precision)[0], x @ weight.T)

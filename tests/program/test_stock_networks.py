"""Every stock network raises to a program, and each translation of that answers as the module does in float64."""

import dataclasses
import json
from functools import cache

import pytest

from graphkiln.export.capture.raising import raise_program
from graphkiln.runtime import BackendUnavailable
from graphkiln.runtime.store.migration import migrated
from programs import by_the_interpreter, in_onnx, on_the_cpu, on_the_gpu_kernels
from stock import NETWORKS, assert_close, raw_outputs, stock

pytestmark = pytest.mark.parametrize("name", NETWORKS)


@cache
def raised(name):
    checkpoint, items = stock(name)
    program = raise_program(checkpoint.task, checkpoint.network)
    return program, checkpoint.task.codec, items, raw_outputs(checkpoint, items)


def test_the_interpreter(name):
    program, codec, items, expected = raised(name)
    assert_close(by_the_interpreter(program, codec, items), expected, 2e-6)


def test_the_migration_of_an_older_bundle(name):
    if name == "lone nodes":
        pytest.skip("no older bundle has this setting")
    (checkpoint, items), expected = stock(name), raised(name)[-1]
    weights = {key: value.numpy() for key, value in checkpoint.network.state_dict().items()}
    task, codec = json.loads(json.dumps(dataclasses.asdict(checkpoint.task))), checkpoint.task.codec
    if name in ("mp+lin", "lin", "mlp", "triples", "triples, sums"):  # No release had kernels for these.
        with pytest.raises(BackendUnavailable, match="export it again"):
            migrated(codec, task, weights)
    else:
        assert_close(by_the_interpreter(migrated(codec, task, weights), codec, items), expected, 2e-6)


@pytest.mark.kernels
def test_native_cpu(name, kernels):
    program, codec, items, expected = raised(name)
    assert_close(on_the_cpu(program, codec, kernels, threads=2)(items), expected)


def test_native_cudas_kernels(name):
    program, codec, items, expected = raised(name)
    for count in (len(items), 1):
        assert_close(on_the_gpu_kernels(program, codec, items[:count]), expected[:count])


def test_onnx(name):
    program, codec, items, expected = raised(name)
    for form in codec.forms:
        for count, precision, tolerance in ((len(items), "fp32", 2e-5), (1, "fp32", 2e-5), (2, "bf16", 0.1)):
            found = in_onnx(program, codec, form, items[:count], precision)
            assert (found is None) == (name == "labeller, pairwise")  # That one is traced.
            if found:
                assert_close(found, expected[:count], tolerance)

"""A user's module gets a program that answers as it does; or none, and then says why. It never gets a wrong one."""

import numpy as np
import pytest
import torch
from torch import nn

from graphkiln.export import export
from graphkiln.export.capture.raising import raise_program
from graphkiln.export.module import open_module
from graphkiln.runtime import CheckFailed
from graphkiln.runtime.program.types import Declined
from graphkiln.train import GraphEncoding, Target
from programs import in_onnx, on_the_cpu, on_the_gpu_kernels
from stock import assert_close, raw_outputs
from support import random_graph, randomised

GRAPHS = [random_graph(np.random.default_rng(n), n) for n in range(1, 25)]
SETTINGS = {"encoding": GraphEncoding.fit(GRAPHS), "targets": [Target("a"), Target("b")]}


class Pooled(nn.Module):
    """`step` works on (B, n, n, 2), and has the mask of pairs."""

    def __init__(self, step):
        super().__init__()
        self.read, self.step = nn.Linear(SETTINGS["encoding"].channels, 2), step

    def forward(self, x, mask):
        real = mask[:, :, None, None] * mask[:, None, :, None]
        return (self.step(self.read(x), real) * real).sum((1, 2)) / real.sum((1, 2))


def opened(step):
    return open_module(randomised(Pooled(step)), GRAPHS[:4], SETTINGS["encoding"], None, SETTINGS["targets"])[0]


def exported(step, folder):
    module = randomised(Pooled(step))
    export(module, GRAPHS[2:8], out=folder / "b", buckets=1, batch=1, max_nodes=24, **SETTINGS)
    return module


RAISED = {
    "a sum into zeros": lambda y, _: torch.zeros(y.shape).add_(y),
    "a fill of ones": lambda y, _: y * torch.ones(y.shape).masked_fill_(y > 0, 0.5),
    "a tiny log1p": lambda y, _: 1e7 * (1e-7 * y).log1p(),
    "a division with a keyword": lambda y, _: torch.div(y, 2, rounding_mode=None),
    "truth values": lambda y, real: y * ((real > 0) & (y < 0.3)),
}


@pytest.mark.parametrize("step", RAISED.values(), ids=RAISED)
@pytest.mark.parametrize("inference", [False, True])
def test_it_raises_and_every_backend_answers_as_it_does(step, inference):
    checkpoint = opened(step)
    with torch.inference_mode(inference):
        program, codec = raise_program(checkpoint.task, checkpoint.network), checkpoint.task.codec
    expected = raw_outputs(checkpoint, items := list(map(codec.encode, GRAPHS[:8:3])))
    assert_close(on_the_cpu(program, codec)(items), expected)
    assert_close(in_onnx(program, codec, "dense", items), expected)
    assert_close(on_the_gpu_kernels(program, codec, items), expected)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda y, real: y * (1 + (max(real.sum((1, 2, 3)).tolist()) > 300)), "tolist of a tensor that depends"),
        (lambda y, real: y * (1 + float(real.numpy().sum() > 300)), "numpy of a tensor that depends"),
        (lambda y, real: y * (1 + float(np.asarray(real).sum() > 300)), "of a tensor that depends"),
        (lambda y, real: y * (2 if real.sum().item() > 300 else 1), "a branch that depends on the item"),
    ],
)
def test_what_the_recorder_cannot_follow_is_declined(step, cause):
    checkpoint = opened(step)
    with pytest.raises(Declined, match=cause):
        raise_program(checkpoint.task, checkpoint.network)


def test_a_program_that_holds_only_for_small_graphs_is_not_kept(tmp_path):
    with pytest.raises(CheckFailed, match=r"another course on an item of 17 nodes, [^;]* line \d+ of test_raising.py"):
        exported(lambda y, _: y + y[:, :16].mean(1, keepdim=True), tmp_path)


def test_a_branch_for_one_size_is_found(tmp_path):
    with pytest.raises(CheckFailed, match="takes another course on an item of 17 nodes"):
        exported(lambda y, _: 2 * y if y.shape[1] == 17 else y, tmp_path)

"""Two processes under torchrun, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from graphkiln.runtime import BackendUnavailable
from graphkiln.train import train
from graphkiln.train.checkpoint import read_checkpoint
from graphkiln.train.loop.devices import choose_device

pytestmark = pytest.mark.slow

COMMON = {"epochs": 3, "width": 16, "threads": 1, "device": "cpu", "learning_rate": 1e-3, "warmup_steps": 0}
RUNS = {
    # `normalise` cancels a bias, so Adam would move that one by rounding alone.
    "graph-classification": {"blocks": 2, "batch_size": 5, "normalise": False},
    "ldpc": {"repeats": 2, "batch_size": 1, "words_per_epoch": 6, "held_out_words": 4},  # One process gets no word.
    "map": {"repeats": 2, "batch_size": 3, "instances_per_epoch": 9, "held_out_instances": 1},
}
# The first start dies in its second epoch; the second resumes.
PROGRAM = """
import json, os, sys
from graphkiln.train import train

def report(note, done, total):
    if sys.argv[1] == "die" and done > total / 2:
        os._exit(9)
    assert sys.argv[1] == "die" or done > total / 3 or recipe != "graph-classification", "it started again"

for recipe, data, settings in json.loads(sys.argv[2]):
    train(recipe, data, out=recipe, settings=settings, resume=True, report=report)
"""


def test_two_processes_give_one_processs_weights_and_resume(tmp_path, graph_file):
    runs = [(name, str(graph_file) if "graph" in name else None, COMMON | own) for name, own in RUNS.items()]
    (tmp_path / "run.py").write_text(PROGRAM)

    def torchrun(mode):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        command = [sys.executable, *launch, "run.py", mode, json.dumps(runs)]
        loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        return subprocess.run(command, cwd=tmp_path, env=loopback, capture_output=True, text=True, timeout=600)

    assert torchrun("die").returncode != 0
    assert (tmp_path / "graph-classification.partial").exists()
    done = torchrun("resume")
    assert done.returncode == 0, done.stderr
    for recipe, data, settings in runs:
        one, two = (
            train(recipe, data, out=tmp_path / f"{recipe}-1", settings=settings),
            read_checkpoint(tmp_path / recipe),
        )
        torch.testing.assert_close(two.network.state_dict(), one.network.state_dict(), rtol=0, atol=1e-5)
        for ours, theirs in zip(two.training["history"], one.training["history"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("local", [0, 1])
def test_each_process_needs_a_gpu_of_its_own(monkeypatch, local):
    monkeypatch.setenv("LOCAL_RANK", str(local))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert choose_device("auto") == torch.device("cuda", local)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("auto", "cuda"):
        with pytest.raises(BackendUnavailable, match=r"2 processes need a GPU each.*--nproc-per-node 1"):
            choose_device(name)
    assert choose_device("cpu") == torch.device("cpu")

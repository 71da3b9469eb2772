"""A kill or a full disk at any step leaves the old output whole, the new one whole, or none.

An audit hook sees every step that changes a file. A copy of the folder before a step is what a kill there would leave.
"""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from graphkiln.runtime.store.manifest import sha256
from support import LONG

pytestmark = pytest.mark.slow

WATCHERS = []
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def audit(event, arguments):
    if WATCHERS and (event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        folder, act = WATCHERS.pop()  # What it does itself is no step.
        try:
            if str(arguments[0]).startswith(str(folder)) or (event in CHANGES and arguments[-1] not in (None, -1)):
                act(event)
        finally:
            WATCHERS.append((folder, act))


sys.addaudithook(audit)


@contextmanager
def before_each_step(folder, act):
    WATCHERS.append((folder, act))
    try:
        yield
    finally:
        WATCHERS.clear()


def content(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {str(file.relative_to(path)): sha256(file) for file in files if file.is_file()}


@pytest.fixture(params=["train", "export", "build", "predict"])
def job(request, tmp_path, alist, decoder_checkpoint, decoder_bundle, cli):
    """A command that replaces an old output in the folder that it is given; and that output's name."""
    np.save(tmp_path / "words.npy", np.random.default_rng(0).normal(size=(3000, 7)))
    tiny = [f"--set={each}" for each in ["width=4", "repeats=1", "epochs=2", "words_per_epoch=32", "held_out_words=4"]]
    commands = {
        "train": lambda folder: ["train", "ldpc", "--data", alist, *tiny, "--out", folder / "out", "--force"],
        "export": lambda folder: [
            "export",
            decoder_checkpoint,
            "--data",
            alist,
            "--batch=1",
            "--out",
            folder / "out",
            "--force",
        ],
        "build": lambda folder: ["build", decoder_bundle, "--backend", "tensorrt-rtx", "--engine-dir", folder],
        "predict": lambda folder: [
            "predict",
            decoder_bundle,
            tmp_path / "words.npy",
            "--llr",
            "--out",
            folder / "out",
            "--force",
        ],
    }
    command, folder = commands[request.param], tmp_path / "work"
    folder.mkdir()
    if request.param == "build":
        pytest.importorskip("tensorrt_rtx")
        assert cli(*command(folder)).status == 0
        return command, folder, next(path.name for path in folder.iterdir() if path.is_dir())
    if request.param == "predict":
        (folder / "out").write_text("old")
    else:
        shutil.copytree(decoder_bundle, folder / "out")
    return command, folder, "out"


def test_a_kill_at_any_step(job, cli, tmp_path):
    (command, folder, name), kills = job, []
    old = content(folder / name)
    with before_each_step(folder, lambda _: kills.append(shutil.copytree(folder, tmp_path / f"kill-{len(kills)}"))):
        assert cli(*command(folder)).status == 0
    new = content(folder / name)
    assert len(kills) >= 4
    for kill in kills:
        assert content(kill / name) in (old, new, {})
        if command(kill)[0] == "train":
            assert cli(*command(kill), "--resume").status == 0
            assert content(kill / name)["weights.safetensors"] == new["weights.safetensors"]
            assert not (kill / "out.partial").exists()


def test_a_full_disk_at_any_step(job, cli):
    command, folder, name = job
    old, slow = content(folder / name), command(folder)[0] in ("export", "build") and not LONG
    for last in itertools.count(0, 6 if slow else 1):
        steps = itertools.count()

        def fill(event, steps=steps, last=last):
            if event in ("open", "os.mkdir") and next(steps) >= last:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with before_each_step(folder, fill):
            result = cli(*command(folder), *["--resume"] * (command(folder)[0] == "train"))
        if result.status == 0:
            break
        assert result.status == 2
        assert "No space left" in result.err
        assert not list(folder.glob(".*"))
        if command(folder)[0] != "train" or (folder / name / "onnx").exists():  # Else only its tidying up failed.
            assert content(folder / name) == old
    assert last > 0


def test_a_write_that_breaks_off_in_the_middle(job, cli):
    command, folder, name = job
    old = content(folder / name)
    program = "import resource, sys; from graphkiln.tools.cli import main; "
    program += "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); sys.exit(main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-B", "-c", program, *command(folder)], capture_output=True, text=True)
    assert (done.returncode, "File too large" in done.stderr) == (2, True), done.stderr
    assert content(folder / name) == old

"""What ends a command: limits, memory, pipes, signals and bugs. Exit status 1 is a failed check, and nothing else."""

import bz2
import gzip
import json
import lzma
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from graphkiln.runtime import CheckFailed, limits
from graphkiln.tools.bench import footprint
from graphkiln.tools.cli import predict
from support import RELEASE

MOLECULES = RELEASE / "graph-regression/model.kiln"
linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses signals, and caps the address space")


def started(*arguments, before="", **options):
    program = f"import sys; from graphkiln.tools.cli import main\n{before}\nsys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def graph6(n, sextet):
    return "~" + "".join(chr(63 + (n >> k) % 64) for k in (12, 6, 0)) + sextet * -(-n * (n - 1) // 12) + "\n"


def write_too_large(folder):
    """Each file by name, with what its refusal must say. None of them could be read within the test's caps."""
    ring, atoms = "C1" + "C" * 20000 + "C1", "".join(f"M  V30 {k + 1} C 0 0 0 0\n" for k in range(20000))
    bonds = "".join(f"M  V30 {k + 1} 1 {k + 1} {(k + 1) % 20000 + 1}\n" for k in range(20000))
    molfile = "\n\n\n  0  0  0  0  0  0  0  0  0  0999 V3000\nM  V30 BEGIN CTAB\nM  V30 COUNTS 20000 20000 0 0 0\n"
    molfile += f"M  V30 BEGIN ATOM\n{atoms}M  V30 END ATOM\nM  V30 BEGIN BOND\n{bonds}M  V30 END BOND\n"
    files = {
        "ring.smi": (ring, "atoms other than hydrogen is 20,002"),
        "ring.csv": (f"smiles\n{ring}", "atoms other than hydrogen is 20,002"),
        "long.smi": ("C" * 10**7, "length in characters"),
        "ring.sdf": (molfile + "M  V30 END CTAB\nM  END\n", "limit"),
        "edges.txt": (
            "1\n8192 0\n" + ("0 8000" + " 1" * 8000 + "\n") * 200,
            "8192 nodes, and the bundle holds at most",
        ),
        "large.g6": (graph6(limits.NODES, "~"), "8192 nodes, and the bundle holds at most"),
        "large.jsonl": (json.dumps({"num_nodes": 8192, "positions": [[0, 1, 2]] * 8192}), "the bundle holds at most"),
    }
    for name, (text, _) in files.items():
        (folder / name).write_text(text)
    for suffix, library in (("gz", gzip), ("xz", lzma), ("bz2", bz2)):
        (folder / f"blank.jsonl.{suffix}").write_bytes(library.compress(b"\n" * 10**6) * 5000)
        files[f"blank.jsonl.{suffix}"] = "", "the unpacked size"
    with zipfile.ZipFile(folder / "tu.zip", "w") as archive:
        archive.writestr("T_A.txt", "1, 2\n")
        archive.writestr("T_graph_indicator.txt.gz", gzip.compress(b"1\n" * 10**6) * 100)
    with zipfile.ZipFile(folder / "ogb.zip", "w") as archive:
        for role, text in (("num-node-list", "100000000"), ("num-edge-list", "1"), ("edge", "0,1")):
            archive.writestr(f"raw/{role}.csv", text)
    return {name: message for name, (_, message) in files.items()} | dict.fromkeys(["tu.zip", "ogb.zip"], "of 8,192")


@linux
@pytest.mark.slow
def test_what_is_too_large_is_refused_before_the_work(tmp_path):
    files = write_too_large(tmp_path)
    before = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
for name in {list(files)}:
    print(main(["predict", {str(MOLECULES)!r}, name, "--threads", "1"]))
"""
    out, err = started("--version", before=before, cwd=tmp_path).communicate()
    assert out.split()[: len(files)] == ["2"] * len(files), err
    for (name, message), line in zip(files.items(), err.splitlines(), strict=True):
        assert name in line and message in line, line


def test_a_limit_is_met_before_the_rest_of_the_file_is_read(cli, tmp_path):
    files = {"T_graph_indicator.txt": "1\n" * 9000, "T_A.txt": "1, x\n", "m.uai": "MARKOV 2 6000 6000 2 2 0 1 2 0 1 x"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "graph 1: the number of nodes is 9,000" in cli("predict", MOLECULES, tmp_path / "T_A.txt").err
    assert "table entries so far is 72,000,000" in cli("solve", tmp_path / "m.uai").err
    (tmp_path / "g.g6").write_text(graph6(limits.NODES, "~"))
    assert "edges is 33,550,336" in cli("distinguish", tmp_path / "g.g6", "--test", "1-wl").err


def test_a_graph_that_is_too_large_for_the_bundle_shifts_no_other(cli, graph_bundle, tmp_path):
    (tmp_path / "g.txt").write_text("2\n500 0\n" + "0 0\n" * 500 + "1 0\n1 0\n")
    result = cli("predict", graph_bundle, tmp_path / "g.txt", "--on-error", "skip", "--json")
    assert [(row["id"], "error" in row) for row in map(json.loads, result.out.splitlines())] == [(0, True), (1, False)]


def test_a_molecule_that_is_too_large_is_skipped(cli, tmp_path):
    (tmp_path / "m.smi").write_text("C1" + "C" * 20000 + "C1 ring\nCC ethane\n")
    result = cli("predict", MOLECULES, tmp_path / "m.smi", "--on-error", "skip", "--json")
    assert ["error" in json.loads(line) for line in result.out.splitlines()] == [True, False]


def test_a_code_that_is_too_large_is_refused_by_its_first_lines(cli, decoder_checkpoint, tmp_path):
    for text in ("2 1 1000000000\n0 0\n", "60000 60000 1\n", "256 256 256\n" + ("0 " * 256 + "\n") * 256):
        (tmp_path / "h.qc").write_text(text)
        result = cli("evaluate", decoder_checkpoint, "--data", tmp_path / "h.qc")
        assert (result.status, "limit" in result.err) == (2, True)


def test_running_out_of_memory_in_training_is_no_failed_check(cli, graph_file, tmp_path):
    """No machine has the petabytes that this width takes."""
    settings = "--set", "width=[2, 2]", "--set", "head=mlp", "--set", f"head_widths={10**14}"
    result = cli("train", "graph-classification", "--data", graph_file, "--out", tmp_path / "c", *settings)
    assert (result.status, result.err.startswith("error: out of memory")) == (2, True), result.err
    assert not list(tmp_path.iterdir())


def test_training_that_diverges_is_no_failed_check(cli, graph_file, tmp_path):
    settings = "--set", "learning_rate=1e12", "--set", "width=8"
    result = cli("train", "graph-classification", "--data", graph_file, "--out", tmp_path / "c", *settings)
    assert (result.status, "training diverged" in result.err) == (5, True)


def test_a_benchmark_whose_process_dies_is_no_failed_check(tmp_path):
    with pytest.raises(CheckFailed, match="failed in a process of its own") as error:
        footprint.measure(footprint.Job("native-cpu", "fp32", "cpu", 1, str(tmp_path), None, str(tmp_path)))
    assert error.value.exit_status == 5


@pytest.mark.parametrize("failure", [KeyError("x"), EOFError(), SystemExit(1)])
def test_a_bug_is_no_failed_check(cli, monkeypatch, failure):
    def fail(path):
        raise failure

    monkeypatch.setattr(predict, "open_to_serve", fail)
    result = cli("predict", "a", "b")
    assert (result.status, "Traceback" in result.err, "a bug in graphkiln" in result.err) == (4, True, True)


@linux
@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "inspect", "doctor"])
def test_a_closed_pipe_ends_a_command_quietly(decoder_bundle, tmp_path, command):
    np.save(tmp_path / "words.npy", -np.ones((20000, 7)))
    arguments = {"predict": [decoder_bundle, tmp_path / "words.npy", "--llr"], "inspect": [decoder_bundle]}
    with started(command, *arguments.get(command, ())) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


@linux
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_no_draft_and_the_old_output_whole(decoder_bundle, tmp_path, name):
    np.save(tmp_path / "words.npy", np.ones((5, 7)))
    (tmp_path / "out.csv").write_text("old")
    before = f"import os, signal; signal.signal(signal.{name}, signal.SIG_DFL)\n"
    before += f"os.fsync = lambda _: signal.raise_signal(signal.{name})"
    process = started(
        "predict", decoder_bundle, "words.npy", "--llr", "--out=out.csv", "--force", before=before, cwd=tmp_path
    )
    assert (*process.communicate(), process.returncode) == ("", "", -getattr(signal, name))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.csv", "words.npy"]
    assert (tmp_path / "out.csv").read_text() == "old"


def test_the_flags_that_say_how_to_read_hold_for_one_command(cli, decoder_bundle, tmp_path):
    (tmp_path / "words.csv").write_text("-9,-9,-9,-9,-9,-9,-9\n", "utf-16")
    command = "predict", decoder_bundle, tmp_path / "words.csv", "--llr"
    assert cli(*command, "--encoding", "UTF-16").out.splitlines()[1].startswith("0,0,0,0,0,0,0,0")
    assert "--encoding utf-16" in cli(*command).err


def test_soft_answers_can_be_read_again(cli, decoder_bundle, tmp_path):
    np.save(tmp_path / "words.npy", np.random.default_rng(0).normal(size=(3, 7)))
    for kind in ("csv", "npy"):
        flags = "--llr", "--soft", "--on-error", "skip", "--out", tmp_path / f"soft.{kind}"
        assert cli("predict", decoder_bundle, tmp_path / "words.npy", *flags).status == 0
    one, other = (cli("predict", decoder_bundle, tmp_path / f"soft.{k}", "--llr", "--soft") for k in ("csv", "npy"))
    assert (one.status, one.out) == (0, other.out)

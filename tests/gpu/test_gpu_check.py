"""`make gpu-check`: what it promises, what its exit status says, and how it makes a bare machine ready."""

import json
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from graphkiln.runtime.backends.cuda.presence import gpu_problem
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.parity import criteria
from graphkiln.runtime.store.engines import CannotBuild
from graphkiln.tools.gpu_check import backends, machine, networks, processes, rival, run, sanitizer, wheels
from graphkiln.tools.gpu_check.__main__ import main
from graphkiln.tools.gpu_check.molecules import molecules
from graphkiln.tools.gpu_check.plan import NETWORKS, Check, Options, Setting, rounds
from support import ROOT, long_only

OURS = {"p50_us": 50.0, "items_per_second": 3e5}
THEIRS = {"p50_us": 200.0, "p50_us_without_encoding": 100.0}


@pytest.fixture
def check_gpu(tmp_path, monkeypatch):
    """Runs the command in forks, which see what a test has patched. It gives the status, the report and its rows."""
    monkeypatch.setattr(processes, "_context", multiprocessing.context.ForkContext)
    monkeypatch.setattr(processes, "usable_cores", lambda: 1)  # A fork would wait for its parent's OpenMP threads.
    monkeypatch.chdir(tmp_path)

    def command(*words):
        status, report = main(list(words)), json.loads(Path("gpu-report.json").read_text())
        fields = "network", "backend", "precision", "step"
        return status, report, {str(Check(*map(row.get, fields))): row for row in report["checks"]}

    return command


@pytest.fixture
def gpu(monkeypatch):
    """Stages that all pass at once, as on a machine with PyTorch and no TensorRT."""
    absent = processes.outcome("not run", "it is not installed")
    monkeypatch.setattr(machine, "driver", lambda: {"problem": None, "stand_in": False})
    monkeypatch.setattr(machine, "backend", lambda name: absent if name.startswith(("tensorrt", "onnx")) else {})
    monkeypatch.setattr(networks, "export_network", lambda setting, name: {"description": name})
    for module, timing in ((backends, OURS), (rival, THEIRS)):
        monkeypatch.setattr(module, "build", lambda *_: {})
        monkeypatch.setattr(module, "measure", lambda *_, timing=timing: {"timing": timing})
    monkeypatch.setattr(backends, "serve", lambda *_: {})
    monkeypatch.setattr(backends, "tune", lambda *_: {"trials": ["a tile"]})


def test_it_promises_every_network_in_both_precisions_beside_torch_compile():
    checks = [check for each in rounds(Options(), rehearsal=False) for check in each]
    promised = {str(check) for check in checks if check.promised and check.step == "check"}
    assert promised == {
        f"{network}, {backend}, {precision}"
        for network in ("ppgn", "normalise", "qm9", "decoder", "fgnn")
        for backend in ("native-cuda", "torch.compile")
        for precision in ("fp32", "bf16")
    }
    assert str(checks[0]) == "ppgn, native-cuda, fp32"


def test_a_sound_gpu_passes_without_the_extras_and_is_held_against_the_targets(gpu, check_gpu):
    status, report, rows = check_gpu("--tune", "--network", "ppgn", "--network", "qm9")
    assert (status, report["status"]) == (0, "passed")
    assert (rows["ppgn, tensorrt, fp32"]["status"], rows["ppgn, tensorrt, fp32"]["promised"]) == ("not run", False)
    assert rows["ppgn, native-cuda, bf16, tune"]["trials"] == ["a tile"]
    assert rows["ppgn, native-cuda, fp32"]["timing"]["times_torch_compile_without_encoding"] == 2
    found = {(each["check"], each["figure"]): each["value"] for each in report["targets"]}
    assert found["ppgn, native-cuda, bf16", "p50_us"] == 50
    assert found["ppgn, native-cuda, fp32", "times_torch_compile"] == 4
    assert found["qm9, native-cuda, fp32, tune", "items_per_second"] == 3e5


def test_a_rehearsal_is_never_said_to_have_passed(gpu, check_gpu, monkeypatch):
    monkeypatch.setattr(machine, "driver", lambda: {"problem": None, "stand_in": True})
    status, report, rows = check_gpu("--network", "fgnn")
    assert (status, report["status"], "no time here is a GPU's" in report["timed_on"]) == (0, "emulated", True)
    assert {row["status"] for row in rows.values() if row["promised"]} == {"emulated"}


@pytest.mark.parametrize("cause", ["a tool to build", "a named backend", "a package", "the sanitizer", "the time"])
def test_leaving_out_a_promised_check_exits_3(gpu, check_gpu, monkeypatch, cause):
    def cannot_build(setting, check):
        if check.backend == "inductor-cuda":
            raise CannotBuild("Inductor needs the CUDA toolkit")
        return {}

    words = ["--network", "decoder"]
    if cause == "a tool to build":
        monkeypatch.setattr(backends, "build", cannot_build)
        words, reason = ["--network", "fgnn", "--backend", "native-cuda", "--backend", "inductor-cuda"], "CUDA toolkit"
    elif cause == "a named backend":
        words, reason = ["--network", "ppgn", "--backend", "native-cuda", "--backend", "tensorrt"], "not installed"
    elif cause == "a package":
        monkeypatch.setattr(wheels, "NEEDED", ("numpy", "no-such-package"))
        reason = "it needs no-such-package; "
    elif cause == "the sanitizer":
        monkeypatch.setattr(sanitizer.shutil, "which", lambda *_, **__: None)
        words, reason = [*words, "--sanitize"], "it needs compute-sanitizer"
    else:
        monkeypatch.setattr(rival, "measure", lambda *_: time.sleep(60))
        words, reason = [*words, "--minutes", "0.03"], "the time was up"
    status, _, rows = check_gpu(*words)
    left_out = [row for row in rows.values() if row["promised"] and row["status"] != "passed"]
    assert (status, {reason in row["reason"] for row in left_out}) == (3, {True})


def test_a_crash_or_a_hang_ends_only_its_check_and_each_result_is_written_as_it_comes(gpu, check_gpu, monkeypatch):
    def measure(setting, check):
        if (check.network, check.precision) == ("qm9", "fp32"):
            os._exit(7)
        if check.network == "qm9":
            Path("compiler").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
            time.sleep(60)
        return {"seen": json.loads(Path("gpu-report.json").read_text())}

    monkeypatch.setattr(backends, "measure", measure)
    monkeypatch.setattr(run, "_SHORT", 2 / 450)
    status, report, rows = check_gpu("--backend", "native-cuda", "--network", "qm9", "--network", "decoder")
    crashed, hung, sound, _ = rows.values()
    assert (status, report["status"], sound["status"]) == (1, "failed", "passed")
    assert (crashed["reason"], hung["reason"]) == ("its process died with status 7", "it was stopped after 2 s")
    assert (sound["seen"]["status"], sound["seen"]["checks"][:2]) == ("unfinished", [crashed, hung])
    left = Path("/proc", Path("compiler").read_text(), "stat")
    assert not left.exists() or left.read_text().split()[2] == "Z"


def test_nothing_runs_beside_a_timing(gpu, check_gpu, monkeypatch):
    def stage(*_):
        started = time.monotonic()
        time.sleep(0.1)
        return {"span": [started, time.monotonic()]}

    monkeypatch.setattr(run, "usable_cores", lambda: 16)
    for module in (backends, rival):
        monkeypatch.setattr(module, "build", lambda *_: {"building": stage()["span"]})
        monkeypatch.setattr(module, "measure", stage)
    rows = check_gpu("--network", "decoder")[2].values()
    spans = [row[name] for row in rows for name in ("building", "span")]
    assert all(sum(start < row["span"][1] and row["span"][0] < end for start, end in spans) == 1 for row in rows)


@pytest.mark.slow
def test_what_fails_parity_is_timed_even_so(check_gpu, monkeypatch):
    def measure(setting, check):
        answer = OnnxRuntimeCpu.answer
        OnnxRuntimeCpu.answer = lambda self, items: [outputs + np.nan for outputs in answer(self, items)]
        OnnxRuntimeCpu.answer_compiled = lambda self, items: None
        return real(setting, check)

    real = backends.measure
    monkeypatch.setattr(backends, "measure", measure)
    monkeypatch.setattr(machine, "driver", lambda: {"problem": None, "stand_in": True})
    status, _, rows = check_gpu("--backend", "onnxruntime-cpu", "--network", "ppgn")
    [row] = rows.values()
    assert (status, row["status"], row["parity"]["status"]) == (1, "failed", "failed")
    assert min(row["timing"]["p50_us"], row["timing"]["items_per_second"]) > 0


def test_the_sanitizers_finding_fails_its_check(gpu, check_gpu, tmp_path, monkeypatch):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\necho "$1 $2"\n[ "$1" = --tool=memcheck ]\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, rows = check_gpu("--sanitize", "--backend", "native-cuda", "--network", "decoder")
    sound, racy = (rows[f"decoder, native-cuda, fp32, {name}"] for name in ("memcheck", "racecheck"))
    assert (status, sound["status"], racy["status"]) == (1, "passed", "failed")
    assert racy["output"] == ["--tool=racecheck --error-exitcode=1"]


@pytest.mark.parametrize(
    "words",
    [
        "--backend native-cuda --backend tensorrt --network decoder",
        "--backend tensorrt --network ppgn --network decoder",
        "--tune --network decoder",
        "--sanitize --backend tensorrt",
        "--minutes 0",
    ],
)
def test_options_that_would_check_nothing_are_refused(words):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())


@pytest.mark.skipif(not gpu_problem(), reason="there is a GPU")
def test_doctor_says_that_there_is_no_gpu_outside_a_checkout(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("doctor", "--check-gpu", "--json")
    report = json.loads(result.out)
    assert (result.status, report["status"]) == (3, "no GPU backend ran")
    assert report == json.loads(Path("gpu-report.json").read_text())
    assert all(row["status"] == "not run" and "NVIDIA" in row["reason"] for row in report["checks"])
    assert "--force" in cli("doctor", "--check-gpu").err


SMALL = [(name, "artifacts", True) for name in ("ppgn", "normalise", "qm9")]
FULL = [*((name, "artifacts", False) for name in NETWORKS), ("qm9", "none", False), ("decoder", "none", False)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "artifacts", "small"), [*SMALL, *(pytest.param(*x, marks=long_only) for x in FULL)])
def test_no_network_is_near_a_limit_of_parity(name, artifacts, small, tmp_path, monkeypatch):
    monkeypatch.delenv("GRAPHKILN_DATA", raising=False)
    monkeypatch.setattr(criteria, "_LARGEST_MEAN_ERROR", criteria._LARGEST_MEAN_ERROR / 2)
    monkeypatch.setattr(criteria, "FP32_TOLERANCE", criteria.FP32_TOLERANCE / 4)
    found = networks.export_network(Setting(tmp_path, ROOT / artifacts, small), name)
    assert all(each["sound"] for each in found["on_the_cpu"]), found


def test_the_generated_molecules_have_the_sizes_of_qm9():
    sizes = [graph.num_nodes for graph in molecules(300)]
    assert (sizes[0], round(np.mean(sizes)), max(sizes) <= 29) == (18, 18, True)


def test_only_the_wheels_that_the_machine_lacks_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("wheels/{1}.{2}-{0}".format(platform.machine(), *sys.version_info))).mkdir(parents=True)
    for name in ("numpy", "onnx_ir", "onnxruntime", "no_such_package"):
        with zipfile.ZipFile(folder / f"{name}-99-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    assert wheels.unpack_missing(Path("site")) == os.listdir("site") == ["no_such_package"]  # noqa: PTH208


def test_gathering_replaces_only_other_versions_and_a_failure_loses_nothing(tmp_path, monkeypatch):
    def pip(command):
        Path(command[-2].removeprefix("--dest="), f"{command[-1]}.whl").touch()
        return int("broken" in command[-1])

    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    monkeypatch.setattr(wheels.subprocess, "call", pip)
    assert [wheels.gather([name], "3.12", "x86_64") for name in ("a-1", "b-1", "a-2", "b-broken")] == [0, 0, 0, 1]
    assert sorted(file.stem for file in Path("wheels/3.12-x86_64").iterdir()) == ["a-2", "b-1"]


def test_an_extension_that_does_not_compile_fails_the_check_and_spares_the_others(gpu, check_gpu, tmp_path):
    Path("sound.c").write_text("int x;")
    Path("broken.c").write_text("#error on purpose")
    listed = "[Extension(f'x.{name}', [f'{name}.c'], optional=True) for name in ('broken', 'sound')]"
    Path("setup.py").write_text(f"from setuptools import Extension, setup\nsetup(ext_modules={listed})")
    program = "import json; from graphkiln.tools.gpu_check.extensions import *; print(json.dumps(compile_all(2)))"
    failures = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert [file.name.partition(".")[0] for file in Path("build/typecheck/x").iterdir()] == ["sound"]
    status, report, rows = check_gpu("--failures", failures, "--network", "decoder")
    assert (status, {row["status"] for row in rows.values()}) == (1, {"passed"})
    assert "on purpose" in report["failures"]["x.broken"]


@long_only
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is for Linux")
def test_a_rehearsal_from_a_plain_copy_keeps_every_promise(tmp_path):
    for name in ("runtime", "train", "export", "tools", "artifacts", "tests/stand_in"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("Makefile", "setup.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    command = ["make", "stand-in", "gpu-check", f"GPU_PYTHON={sys.executable}", "ARGS=--tune --sanitize"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"LD_LIBRARY_PATH": "build/stand-in"}, check=True)
    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert (report["status"], report["machine"]["warnings"]) == ("emulated", [])
    assert {row["status"] for row in report["checks"] if row["promised"]} == {"emulated"}
    assert all(row["trials"] for row in report["checks"] if row["step"] == "tune")

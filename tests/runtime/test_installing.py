"""What an install meets on other systems than this one."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from graphkiln.runtime import extensions, verify
from graphkiln.runtime.backends.onnxruntime import cpu
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.tools.gate import pytest_plugin
from support import ROOT, long_only, without_the_library


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["aarch64-macos", "aarch64-linux-gnu", pytest.param("x86_64-macos", marks=long_only)]
)
def test_the_extensions_compile_for_other_systems(target, tmp_path):
    sources = sorted([*ROOT.glob("runtime/**/*.cpp"), *ROOT.glob("train/**/*.cpp")])
    assert len(sources) == 7
    command = [sys.executable, "-m", "ziglang", "c++", "-target", target, "-std=c++17", "-O0", "-g0", "-w", "-c"]
    command += ["-DPy_LIMITED_API=0x030B0000", "-DNAME=portable", f"-I{ROOT}/runtime", f"-I{tmp_path}/python"]
    shutil.copytree(sysconfig.get_paths()["include"], tmp_path / "python")
    for own in Path("/usr/include").glob(f"*-linux-gnu/python{sysconfig.get_python_version()}/pyconfig.h"):
        if "multiarch" in (tmp_path / "python/pyconfig.h").read_text():  # Debian's only forwards, by the system.
            shutil.copy(own, tmp_path / "python")
    for source in sources:
        caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], str(tmp_path))
        done = subprocess.run([*command, source, "-o", tmp_path / "a.o"], capture_output=True, env=os.environ | caches)
        assert done.returncode == 0, done.stderr.decode()


def test_doctor_gives_the_compilers_own_error(cli, tmp_path, monkeypatch):
    (compiler := tmp_path / "c++").write_text("#!/bin/sh\necho 'tiles.h:1: error: no such min' >&2; exit 1\n")
    compiler.chmod(0o700)
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path / "objects"]
    subprocess.run(command, cwd=ROOT, env=os.environ | dict.fromkeys(["CC", "CXX"], str(compiler)), check=True)
    monkeypatch.setattr(extensions, "__file__", str(tmp_path / "graphkiln/runtime/extensions.py"))
    without_the_library(monkeypatch)
    [state] = (each for each in cli("doctor", "--json").json["backends"] if each["name"] == "native-cpu")
    assert "tiles.h:1: error: no such min" in state["problem"]


@pytest.mark.parametrize(
    ("system", "machine", "newest"),
    [
        ("darwin", "x86_64", "1.23.2"),
        *(
            (*each, "1.24")
            for each in [("darwin", "arm64"), ("linux", "aarch64"), ("linux", "x86_64"), ("win32", "AMD64")]
        ),
    ],
)
def test_each_system_takes_one_onnxruntime_that_exists_for_it(system, machine, newest):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    here = {"sys_platform": system, "platform_machine": machine}
    [taken] = (each for each in listed if each.name.startswith("onnxruntime") and each.marker.evaluate(here))
    assert newest in taken.specifier


def test_the_plugin_asks_nothing_new_of_a_pytest_that_has_not_configured_it():
    old = SimpleNamespace(
        getoption=lambda name: [], getini=lambda name: [], invocation_params=SimpleNamespace(dir=ROOT)
    )
    pytest_plugin.pytest_collection_modifyitems(None, old, items := [])
    assert items == []
    old.getini = lambda name: ["a.kiln"]
    with pytest.raises(pytest.UsageError, match=r"pytest 7\.2 or later"):
        pytest_plugin.pytest_collection_modifyitems(None, old, items)


def test_onnxruntime_gets_no_more_threads_than_there_are_cores(graph_bundle, monkeypatch):
    monkeypatch.setattr(cpu, "_WORTH_SHARING", 0)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 2)
    backend = cpu.OnnxRuntimeCpu(open_bundle(graph_bundle), "fp32", 8)
    assert backend._session(backend.buckets[0]).get_session_options().intra_op_num_threads == 2


def test_an_onnxruntime_that_takes_no_weights_from_memory_reads_their_file(graph_bundle, monkeypatch):
    [owner] = (each for each in cpu.ort.SessionOptions.__mro__ if "add_external_initializers" in vars(each))
    monkeypatch.delattr(owner, "add_external_initializers_from_files_in_memory")
    assert verify(graph_bundle, "onnxruntime-cpu").passed

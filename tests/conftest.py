"""An export takes some seconds, so all tests and workers share one bundle for each network. Copy it to change it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

# Each core has a worker, so a library's own threads would only spin while they wait for one another. These are
# defaults: a test that asks for threads gets them. They must be set before the libraries load.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from filelock import FileLock

import own_modules as own
from graphkiln.export import build, export, pack
from graphkiln.runtime import GraphkilnWarning
from graphkiln.runtime.backends.native.cpu.variants import variants
from graphkiln.tools.cli import main
from graphkiln.train import train
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.tasks.graphs.generated import write_graph_text
from support import HAMMING, ROOT, labelled_records, random_classifier

torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker is left with a long one at the end."""
    yield
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    quick = {item.path for item in items if not item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path in quick, item.path not in slow))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("never_skipped"):
        report.outcome, report.longrepr = "failed", f"this test may not be skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def cache_of_the_run(tmp_path_factory):
    os.environ["GRAPHKILN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Or a failure that one test plants would bar the same bundle in the next."""
    monkeypatch.setenv("GRAPHKILN_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="session")
def shared(tmp_path_factory, request):
    """One folder for the whole run. Each worker's own temporary folder lies in the run's."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if hasattr(request.config, "workerinput") else own) / "shared"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def once(shared):
    """`once(name, write)` is a shared path. The first worker to ask calls `write(path)`, and the others wait."""

    def written(name, write):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                write(shared / name)
        return shared / name

    return written


@pytest.fixture(scope="session")
def graph_file(once):
    return once("graphs.txt", lambda file: write_graph_text(file, labelled_records()))


@pytest.fixture(scope="session")
def graph_checkpoint(once):
    checkpoint = random_classifier([record.item for record in labelled_records()], width=(48, 96), depth=1)
    return once("ppgn", lambda out: write_checkpoint(checkpoint, out, force=False))


@pytest.fixture(scope="session")
def graph_bundle(once, graph_checkpoint, graph_file):
    return once("ppgn.kiln", lambda out: export(graph_checkpoint, graph_file, out=out, buckets=3, batch=4))


@pytest.fixture(scope="session")
def alist(once):
    return once("hamming.alist", lambda file: file.write_text(HAMMING))


@pytest.fixture(scope="session")
def decoder_checkpoint(once, alist):
    settings = {"width": 8, "repeats": 2, "epochs": 2, "words_per_epoch": 640, "held_out_words": 50, "warmup_steps": 0}
    return once("fgnn", lambda out: train("ldpc", alist, out=out, settings=settings))


@pytest.fixture(scope="session")
def decoder_bundle(once, decoder_checkpoint, alist):
    return once("fgnn.kiln", lambda out: export(decoder_checkpoint, alist, out=out, batch=4))


@pytest.fixture(scope="session")
def shipped_decoder(once):
    """artifacts/ldpc, for the seeded code of 96 bits."""

    def make(out):
        with pytest.warns(GraphkilnWarning, match="no code was given"):
            export(ROOT / "artifacts/ldpc", out=out, batch=4)

    return once("shipped-decoder.kiln", make)


@pytest.fixture(scope="session")
def gin(once):
    """A user's module, of two sizes. Its smallest example has no edge."""
    examples = list(map(own.edge_list, (2, 5, 9)))
    return once("gin.kiln", lambda out: export(own.trained_gin(), examples, out=out, buckets=2, batch=3))


@pytest.fixture(scope="session")
def packed(once):
    """`packed(bundle)` is its file, which all tests share."""
    return lambda bundle: once(f"{bundle.parent.name}-{bundle.stem}.gk", lambda out: pack(bundle, out=out))


@pytest.fixture(scope="session")
def sdk(once):
    """It has been moved since it was made."""

    def make(out):
        subprocess.run(["make", "--quiet", "sdk", f"SDK={out}-made"], cwd=ROOT, check=True)
        shutil.move(f"{out}-made", out)

    return once("sdk", make)


@pytest.fixture(scope="session")
def with_kernels(once):
    """`with_kernels(bundle)` is its packed file for sm 90. The engines are in the folder of that name."""
    pytest.importorskip("triton")

    def make(bundle, out):
        build(bundle, "native-cuda", arch="sm_90", engine_dir=out.with_suffix(""))
        assert pack(bundle, out=out, engine_dir=out.with_suffix("")).gpus == ("sm_90",)

    return lambda bundle: once(f"gpu-{bundle.stem}.gk", lambda out: make(bundle, out))


@pytest.fixture(params=["graph_bundle", "decoder_bundle"])
def bundle(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["amx", "avx512bf16", "avx512", "avx2", "portable"])
def kernels(request):
    return {each.name: each for each in variants()}.get(request.param) or pytest.skip(
        f"this CPU has no {request.param}"
    )


@pytest.fixture(scope="session")
def libcuda(shared):
    """The stand-in driver's file."""
    if sys.platform != "linux":
        pytest.skip("the stand-in driver is for Linux")
    pytest.importorskip("cuda.bindings.driver")
    # A sanitizer that is preloaded for the tests must not get into the compiler.
    with FileLock(shared / "stand-in.lock"):
        subprocess.run(["make", "--quiet", "stand-in"], cwd=ROOT, check=True, env=os.environ | {"LD_PRELOAD": ""})
    return ROOT / "build/stand-in/libcuda.so.1"


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / folder.name)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *capfd.readouterr())

    return run

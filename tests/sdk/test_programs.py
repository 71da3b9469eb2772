"""C and C++ programs, built against the SDK outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from graphkiln.export import export
from graphkiln.runtime import Word, load, read_graphs
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.train.tasks.decoding.channel import transmit
from sdk.small_files import STORED
from support import ROOT, labelled_records, real_data

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the SDK is tested on Linux")]

STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Werror"


def run(*command, text="", **environment):
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="session", params=["C99, by CMake", "C++, by pkg-config"])
def examples(request, sdk, tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples/c", tmp_path_factory.mktemp("examples") / "c")
    if "CMake" in request.param:
        flags = f"-DCMAKE_PREFIX_PATH={sdk}", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}", "-DCMAKE_C_EXTENSIONS=OFF"
        run("cmake", "-S", folder, "-B", folder / "build", *flags)
        run("cmake", "--build", folder / "build")
        return folder / "build"
    found = run("pkg-config", "--cflags", "--libs", "graphkiln", PKG_CONFIG_PATH=str(sdk / "lib/pkgconfig")).split()
    for name in ("classify", "decode"):
        run(
            "c++",
            "-std=c++11",
            *STRICT,
            "-xc++",
            folder / f"{name}.c",
            "-o",
            folder / name,
            *found,
            f"-Wl,-rpath,{sdk}/lib",
        )
    return folder


def classified(examples, file, graphs, *arguments, **environment):
    """Nine digits hold all of a float32, and a logit is one."""
    parts = ([g.num_nodes, len(g.edges), *g.node_labels, *np.pad(g.edges, [(0, 0), (0, 1)]).flat] for g in graphs)
    text = "".join(" ".join(map(str, each)) + "\n" for each in parts)
    lines = run(examples / "classify", file, *arguments, text=text, **environment).splitlines()
    return np.array([line.split()[3:] for line in lines], np.float32)


def decoded(examples, file, llr, *arguments, **environment):
    text = "".join(" ".join(f"{x:.9g}" for x in word) + "\n" for word in llr)
    lines = np.array(
        [line.split() for line in run(examples / "decode", file, *arguments, text=text, **environment).splitlines()]
    )
    return lines[:, 1:].astype(np.float32), lines[:, 0] == "decoded"


def test_the_classifier_gives_pythons_bits(examples, packed, graph_bundle):
    graphs = [record.item for record in labelled_records()]
    np.testing.assert_array_equal(
        classified(examples, packed(graph_bundle), graphs), load(graph_bundle, "native-cpu").predict(graphs)
    )


def test_the_classifier_gives_pythons_bits_on_mutag(examples, packed, once):
    graphs = list(read_graphs(data := real_data("graphs/benchmark/MUTAG.zip")))
    bundle = once("mutag.kiln", lambda out: export(ROOT / "artifacts/mutag", data, out=out, buckets=1, batch=1))
    assert len(graphs) == 188
    np.testing.assert_array_equal(
        classified(examples, packed(bundle), graphs), load(bundle, "native-cpu").predict(graphs)
    )


def test_the_decoder_gives_pythons_bits_on_1000_words(examples, packed, shipped_decoder):
    llr = transmit(open_bundle(shipped_decoder).codec.code, 1000, 2, 1, np.random.default_rng(0))[1].astype(np.float32)
    posterior, flags = decoded(examples, packed(shipped_decoder), llr)
    with load(shipped_decoder, "native-cpu") as model:
        np.testing.assert_array_equal(posterior, expected := model.predict(list(map(Word, llr))))
        np.testing.assert_array_equal(flags, model.is_codeword(expected))
    assert 500 < flags.sum() < 1000


def test_the_examples_run_on_the_stand_in_gpu(examples, libcuda, with_kernels, graph_bundle, shipped_decoder):
    on_the_gpu = {"LD_LIBRARY_PATH": str(libcuda.parent)}
    graphs = [record.item for record in labelled_records()][:3]
    found = classified(examples, with_kernels(graph_bundle), graphs, "native-cuda", **on_the_gpu)
    np.testing.assert_allclose(found, load(graph_bundle, "native-cpu").predict(graphs), rtol=1e-4, atol=1e-5)
    llr = transmit(open_bundle(shipped_decoder).codec.code, 5, 5, 0, np.random.default_rng(0))[1].astype(np.float32)
    posterior, flags = decoded(examples, with_kernels(shipped_decoder), llr, "native-cuda", **on_the_gpu)
    np.testing.assert_allclose(posterior, load(shipped_decoder, "native-cpu").predict(list(map(Word, llr))), atol=1e-3)
    assert flags.all()


def test_it_links_only_the_runtimes_and_exports_only_its_own_names(sdk):
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", run("readelf", "--dynamic", sdk / "lib/libgraphkiln.so"))
    assert {name for name in needed if not name.startswith("ld-")} <= {
        "libstdc++",
        "libgcc_s",
        "libm",
        "libc",
        "libdl",
        "libpthread",
    }
    names = [
        line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", sdk / "lib/libgraphkiln.so").splitlines()
    ]
    declared = re.findall(r"^GK_API .*?(gk_\w+)\(", (sdk / "include/graphkiln.h").read_text(), re.MULTILINE)
    assert sorted(name for name in names if not name.startswith("gk_internal_")) == sorted(declared)


def stress(library, folder, *flags):
    source, link = ROOT / "tests/sdk/stress.cpp", [library, f"-Wl,-rpath,{library.parent}", "-pthread"]
    run("c++", "-std=c++17", f"-I{ROOT}/runtime", *flags, source, "-o", folder / "stress", *link)
    return folder / "stress"


def test_a_warm_call_allocates_nothing_and_ignores_the_callers_traps_and_rounding(sdk, packed, graph_bundle, tmp_path):
    program = stress(sdk / "lib/libgraphkiln.so.1", tmp_path)
    for file in (*STORED, packed(graph_bundle)):
        cold, warm = map(int, run(program, "arithmetic", file).split())
        assert (cold > 0, warm) == (True, 0), file


def test_eight_threads_on_one_model_are_clean_under_threadsanitizer(packed, graph_bundle, tmp_path):
    library, flags = tmp_path / "libgraphkiln.so.1", ["-fsanitize=thread", "-O1", "-g1"]
    run(sys.executable, ROOT / "runtime/library/build.py", library, "--only", "portable", "--", *flags)
    assert b"__tsan_write" in library.read_bytes()
    program = stress(library, tmp_path, "-fsanitize=thread")
    for file in (*STORED, packed(graph_bundle)):  # GCC's sanitizer cannot map its memory under a wide randomisation.
        run("setarch", "--addr-no-randomize", program, "threads", file, TSAN_OPTIONS="halt_on_error=1")

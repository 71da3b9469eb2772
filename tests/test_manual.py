"""The manual's commands and Python run as printed, on generated files. Only training is cut short."""

import contextlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import typer

import own_modules as own
from graphkiln.runtime import limits
from graphkiln.runtime.backends.cuda.presence import gpu_problem
from graphkiln.tools.cli import app, main
from samples import random_line, write_bvh, write_sdf
from support import HAMMING, ROOT, labelled_records

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "artifacts/README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = [*ROOT.glob("tools/**/*.py"), *ROOT.glob("figures/*.py")]
SHORTER = {
    "graph-classification": "epochs=3 width=16 blocks=2 batch_size=8 warmup_steps=0",
    "molecule-regression": "epochs=1 width=8 blocks=1 head_widths=[8]",
    "ldpc": "epochs=1 repeats=1 words_per_epoch=64 held_out_words=10",
    "motion": "epochs=1 layers=1 windows_per_epoch=64",
}


def blocks(page):
    return re.findall(r"^```(sh|python|c)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_mutag_like(file):
    """Paths of three kinds of atom, and every other one of a single kind."""
    sizes = [5 + k % 3 for k in range(100)]
    starts = np.cumsum([1, *sizes])
    edges = [f"{i}, {i + 1}" for start, n in zip(starts, sizes, strict=False) for i in range(start, start + n - 1)]
    tables = {
        "A": edges,
        "edge_labels": [k % 2 for k in range(len(edges))],
        "graph_indicator": np.repeat(np.arange(1, 101), sizes),
        "node_labels": [i % 3 * (k % 2) for k, n in enumerate(sizes) for i in range(n)],
        "graph_labels": [k % 2 for k in range(100)],
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, rows in tables.items():
            archive.writestr(f"MUTAG/MUTAG_{name}.txt", "\n".join(map(str, rows)))


def run(page, request):
    for language, text in blocks(page):
        if language == "python":
            given = {"module": own.trained_gin(), "examples": [own.edge_list(n) for n in (4, 7, 9)]}
            exec(text, given | {"graphs": [record.item for record in labelled_records()]})
            continue
        if language == "c":
            sdk = request.getfixturevalue("sdk")
            link = f"-I{sdk}/include", f"-L{sdk}/lib", f"-Wl,-rpath,{sdk}/lib", "-lgraphkiln"
            subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-xc", "-", *link], input=text.encode(), check=True)
            subprocess.run("./a.out", check=True)
            continue
        for program, *words in (shlex.split(line, comments=True) for line in text.splitlines()):
            if "train" in words:
                shorter = SHORTER.get(words[words.index("train") + 1], "epochs=1")
                words += [word for setting in shorter.split() for word in ("--set", setting)]
            if program == "graphkiln" and "native-cuda" in words and gpu_problem():
                on_the_stand_in = os.environ | {"LD_LIBRARY_PATH": str(request.getfixturevalue("libcuda").parent)}
                subprocess.run([sys.executable, "-m", "graphkiln.tools", *words], check=True, env=on_the_stand_in)
            elif program == "graphkiln":
                assert main(words) == 0, words
            elif program == "torchrun":
                subprocess.run([sys.executable, "-m", "torch.distributed.run", *words], check=True, timeout=300)
            else:
                assert program == "make"
                assert re.search(f"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def after_the_quick_start(tmp_path_factory, request):
    folder, rng = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    write_mutag_like(folder / "MUTAG.zip")
    (folder / "96.3.963.alist").write_text(HAMMING)
    smiles = [f"{tail}C1{'C' * size}C1" for size in range(1, 11) for tail in ("C", "O")]
    (folder / "solubility.csv").write_text("smiles,logS\n" + "".join(f"{s},{len(s)}\n" for s in smiles))
    write_sdf(folder / "candidates.sdf", smiles[:3], embed=False)
    (folder / "graphs.jsonl").write_text("".join(json.dumps(random_line(rng)) + "\n" for _ in range(20)))
    write_bvh(folder / "clips/walk.bvh", 250)
    write_bvh(folder / "walk.bvh", 40)
    with contextlib.chdir(folder):
        run(PAGES[0], request)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page)], ids=lambda page: page.stem)
def test_a_page_runs(after_the_quick_start, page, request):
    run(page, request)


def test_every_flag_and_link_in_the_manual_exists():
    commands = typer.main.get_command(app).commands
    flags = {flag for command in commands.values() for option in command.params for flag in option.opts}
    flags |= set(re.findall(r'"(--[\w-]+)"', "".join(file.read_text() for file in SCRIPTS)))
    others = {"--help", "--standalone", "--nproc-per-node", "--model-repository", "--cflags", "--libs"}
    for page in PAGES:
        assert set(re.findall(r"(?<![\w!-])--[a-z][\w-]*", page.read_text())) <= flags | others, page
        for path, anchor in re.findall(r"(?<!&)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (page, anchor)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_make_target_and_source_path_on_a_page_exists(page):
    text, targets = page.read_text(), re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert [target for target in re.findall(r"`make ([\w-]+)", text) if target not in targets] == []
    paths = re.findall(r"`((?:runtime|train|export|tools|tests|examples|figures)/[a-z_/.]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+)", PAGES[0].read_text())}
    assert set(PAGES[1:]) <= linked


def test_the_python_reference_is_current_and_names_no_private_module():
    text = (ROOT / "docs/python.md").read_text("utf-8")
    current = runpy.run_path(str(ROOT / "docs/python_reference.py"))["page"]()
    assert text == current, "run .venv/bin/python docs/python_reference.py"
    assert not re.findall(r"graphkiln\.\w+\.\w+", text)


def test_the_stated_limits_are_the_real_ones():
    text = (ROOT / "docs/reference.md").read_text()
    for name in {name for name in vars(limits) if name.isupper()} - {"THREADS", "UNPACKED_BYTES"}:
        assert f" {getattr(limits, name):,} " in text
    assert f" {limits.UNPACKED_BYTES // 10**9} GB " in text

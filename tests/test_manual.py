"""The manual's commands and programs run as printed, and print what it shows. The data is generated, and training is
cut short. So any number may differ, and "..." stands for the rest of a line, or by itself for any lines.
"""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import typer

from graphkiln.runtime import limits
from graphkiln.runtime.backends.cuda.presence import gpu_problem
from graphkiln.tools.cli import app, main
from samples import random_line, write_bvh, write_sdf
from support import HAMMING, LONG, ROOT, labelled_records

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "artifacts/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
NUMBER = r"-?\d[\d.]*(?:e-?\d+)?"
MODULES = {"graphkiln": "graphkiln.tools", "torchrun": "torch.distributed.run", "pytest": "pytest"}
SCRIPTS = [*ROOT.glob("tools/**/*.py"), *ROOT.glob("figures/*.py")]
SHORTER = {
    "graph-classification": "epochs=3 width=16 blocks=2 batch_size=8 warmup_steps=0",
    "molecule-regression": "epochs=1 width=8 blocks=1 head_widths=[8]",
    "ldpc": "epochs=1 repeats=1 words_per_epoch=64 held_out_words=10",
    "motion": "epochs=1 layers=1 windows_per_epoch=64",
}


def blocks(page):
    return re.findall(r"^```(sh|console|python|c|output)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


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


def assert_shown(shown, printed):
    def pattern(line):
        end, line = (".*", line[:-3]) if line.endswith("...") else (" *", line)
        words = (NUMBER.join(map(re.escape, re.split(NUMBER, word))) for word in line.split())
        return f" *{' +'.join(words)}{end}\n" if line else r"(.*\n)*"

    printed = re.sub(r".*\(\d+/\d+\)\n", "", printed)  # The progress.
    assert re.fullmatch("".join(map(pattern, shown.splitlines())), printed), f"{shown}\nis not\n{printed}"


def printed_by(work):
    with contextlib.redirect_stdout(io.TextIOWrapper(both := io.BytesIO(), write_through=True)) as text:
        with contextlib.redirect_stderr(text):
            work()
        return both.getvalue().decode()


def command(line, request):
    """Returns what it prints."""
    program, *words = shlex.split(line.replace("$PWD", str(Path.cwd())), comments=True)
    together = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
    if "train" in words:
        shorter = SHORTER.get(words[words.index("train") + 1], "epochs=1")
        words += [word for setting in shorter.split() for word in ("--set", setting)]
    if program == "make":
        assert re.search(f"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        if words == ["sdk"]:
            shutil.copytree(request.getfixturevalue("sdk"), "build/sdk", symlinks=True)
        return ""
    if program == "graphkiln" and "native-cuda" in words and gpu_problem():
        together["env"] = os.environ | {"LD_LIBRARY_PATH": str(request.getfixturevalue("libcuda").parent)}
    elif program == "graphkiln":
        statuses = []
        printed = printed_by(lambda: statuses.append(main(words)))
        assert statuses == [0], printed
        return printed
    done = subprocess.run(
        [*([sys.executable, "-m", MODULES[program]] if program in MODULES else [program]), *words], **together
    )
    assert done.returncode == 0, done.stdout
    return re.sub("warning: .*(stand-in|emulated).*\n", "", done.stdout).replace("parity emulated", "parity passed")


def run(page, request):
    names, printed = {"graphs": [record.item for record in labelled_records()]}, ""
    for language, text in blocks(page):
        if language == "python":
            printed = printed_by(partial(exec, text, names))
        elif language == "output":
            assert_shown(text, printed)
        elif language == "c":
            Path("ring.c").write_text(text)
        elif language == "sh":
            for line in text.splitlines():
                command(line, request)
        else:
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                assert_shown(shown, command(line, request))


@contextlib.contextmanager
def with_a_mirror(folder):
    (mirror := folder / "mirror").mkdir()
    write_mutag_like(mirror / "MUTAG.zip")
    with contextlib.chdir(folder), patch.dict(os.environ, GRAPHKILN_MIRROR=str(mirror)):
        yield


@pytest.fixture(scope="module")
def after_the_quick_start(tmp_path_factory, request):
    folder, rng = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    (folder / "96.3.963.alist").write_text(HAMMING)
    smiles = [f"{tail}C1{'C' * size}C1" for size in range(1, 11) for tail in ("C", "O")]
    (folder / "solubility.csv").write_text("smiles,logS\n" + "".join(f"{s},{len(s)}\n" for s in smiles))
    write_sdf(folder / "candidates.sdf", smiles[:3], embed=False)
    (folder / "graphs.jsonl").write_text("".join(json.dumps(random_line(rng)) + "\n" for _ in range(20)))
    write_bvh(folder / "clips/walk.bvh", 250)
    write_bvh(folder / "walk.bvh", 40)
    (folder / "models").mkdir()
    (folder / "models/one.uai").write_text("MARKOV 3 2 2 2 2 2 0 1 2 1 2 4 1 2 3 4 4 4 1 1 2")
    (folder / "one.evid").write_text("1 0 1")
    (folder / "artifacts").mkdir()  # The shipped solver's 32 rounds take minutes to export, and the stored one has 2.
    stored = ROOT / "tests/formats/9681b7c/graphical-model/model.kiln/checkpoint"
    (folder / "artifacts/map").symlink_to(ROOT / "artifacts/map" if LONG else stored)
    with with_a_mirror(folder):
        run(PAGES[0], request)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES[1:] if blocks(x) and x not in GUIDES], ids=lambda page: page.stem)
def test_a_page_runs(after_the_quick_start, page, request):
    run(page, request)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_runs_in_an_empty_folder(page, request, tmp_path):
    with with_a_mirror(tmp_path):
        run(page, request)


@pytest.mark.parametrize("printed", ["parity failed: 3 cases\nend\n", "parity passed: 3 cases\n", "", "end\n"])
def test_other_words_than_those_shown_are_noticed(printed):
    assert_shown(shown := "parity passed: 1.5 cases\n...\nend\n", "parity  passed: 2e-06 cases\none\ntwo\nend\n")
    with pytest.raises(AssertionError):
        assert_shown(shown, printed)


def test_the_table_of_backends_is_current():
    current = runpy.run_path(str(ROOT / "docs/support_table.py"))["page"]()
    assert (ROOT / "docs/serving.md").read_text("utf-8") == current, "run .venv/bin/python docs/support_table.py"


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
    promised = {name.partition(".")[2] for name in json.loads((ROOT / "tests/promises.json").read_text())["python"]}
    internal = {"PPGN.trace", "PPGN.bulk_layers"}  # No release's manual has shown them.
    assert {name for name in promised if f"`{name}`" not in text and f"`{name}(" not in text} == internal


def test_the_stated_limits_are_the_real_ones():
    text = (ROOT / "docs/reference.md").read_text()
    for name in {name for name in vars(limits) if name.isupper()} - {"THREADS", "UNPACKED_BYTES"}:
        assert f" {getattr(limits, name):,} " in text
    assert f" {limits.UNPACKED_BYTES // 10**9} GB " in text

"""Stores what a release writes and answers, for tests/test_releases.py. Run it with that release's graphkiln:

    PYTHONPATH=tests python tests/formats/record.py tests/formats/COMMIT [TASK ...]

Nothing in such a folder may be edited afterwards, and its SHA256SUMS shows if it was.
"""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from samples import random_line, write_bvh
from support import HAMMING, ROOT, random_graph

BRIEFLY = "epochs=2 learning_rate=0.05 warmup_steps=0"
FGNN = f"{BRIEFLY} width=4 layers=1"
# Each task's input file, the data that it is trained on, and its settings.
TASKS = {
    "graph-classification": ("graphs.jsonl", "graphs.jsonl", f"{BRIEFLY} width=4 blocks=2 depth=1"),
    "graph-regression": ("molecules.csv", "molecules.csv", f"{BRIEFLY} width=4 blocks=1 head_widths=4"),
    "factor-graph": ("factors.jsonl", "factors.jsonl", FGNN),
    "map": ("chains.jsonl", None, f"{FGNN} repeats=1 instances_per_epoch=64 held_out_instances=1"),
    "max-product": ("model.uai", None, ""),
    "motion": ("walk.bvh", "clips", f"{FGNN} past=5 future=2 windows_per_epoch=64"),
    "ldpc": ("words.csv", "code.alist", f"{FGNN} repeats=2 words_per_epoch=64 held_out_words=4"),
    "decoder": ("words.csv", "code.alist", f"{BRIEFLY} rounds=2 channel_width=4 words_per_epoch=64 held_out_words=4"),
    "graphical-model": ("model.uai", None, f"{BRIEFLY} width=4 rounds=2 models=8 held_out_models=1"),
    "molecule-regression": ("molecules.csv", "molecules.csv", f"{BRIEFLY} width=2 blocks=1 head_widths=2 members=2"),
    "node-classification": ("nodes.jsonl", "nodes.jsonl", f"{BRIEFLY} width=4 blocks=2 depth=1 head_widths=4"),
}


def graphkiln(*words: object, check: bool = True) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "graphkiln.tools", *map(str, words)]
    return subprocess.run(command, check=check, stdout=subprocess.PIPE, text=True)


def write_inputs(rng: np.random.Generator) -> None:
    def write_lines(name, lines):
        rounded = json.loads(json.dumps(lines), parse_float=lambda text: round(float(text), 2))
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in rounded))

    def graph(k):
        drawn = random_graph(rng, 1 + k % 7)
        parts = {"edges": drawn.edges.tolist(), "node_labels": drawn.node_labels.tolist()}
        return {"num_nodes": drawn.num_nodes, **parts, "target": ["even", "odd"][k % 2]}

    def chain(n):
        budget = {"scopes": [list(range(9))], "features": [np.eye(8)[n % 8].tolist()]}
        pair = {"scopes": [[i, i + 1] for i in range(n - 1)], "features": rng.random((n - 1, 4)).tolist()}
        unary = rng.random((n, 2)).tolist()
        return {"num_variables": n, "factors": {"budget": budget, "pair": pair}, "variable_features": unary}

    write_lines("graphs.jsonl", [graph(k) for k in range(10)])
    write_lines("factors.jsonl", [random_line(rng) for _ in range(10)])
    write_lines("chains.jsonl", [chain(9), chain(10)])
    smiles = [tail + ring for ring in ("", "C1CC1", "c1ccncc1", "C=O", "C#N") for tail in ("C", "OC")]
    Path("molecules.csv").write_text("smiles,target\n" + "".join(f"{each},{len(each)}\n" for each in smiles))
    Path("model.uai").write_text("MARKOV 3 2 2 2 3 1 0 2 0 1 2 1 2 2 1 3 4 5 1 2 4 4 1 7 3 2\n")
    Path("code.alist").write_text(HAMMING)
    np.savetxt("words.csv", rng.normal(-2, 2, (4, 7)), "%.2f", ",")
    write_bvh(Path("clips/walk.bvh"), 60)
    write_bvh(Path("walk.bvh"), 10, phase=1)
    write_lines("nodes.jsonl", [line | {"target": line["node_labels"]} for line in map(graph, range(10))])


def record(task: str, folder: Path) -> None:
    file, data, settings = TASKS[task]
    if task == "max-product":
        graphkiln("solve", file, "--fgnn", task, "--iterations", 1)
    else:
        changes = [f"--set={each}" for each in settings.split()]
        graphkiln("train", task, *(["--data", data] if data else []), "--out", task, *changes)
    bundle = folder / "model.kiln"
    folder.mkdir()
    sample = write_bvh(Path("short/walk.bvh"), 18).parent if task == "motion" else data or file
    graphkiln("export", task, "--data", sample, "--out", bundle, "--buckets", 1, "--batch", 1)
    shutil.copy(file, folder)
    flags, answers = ["--llr", "--soft"] if file == "words.csv" else [], {}
    for backend in ("native-cpu", "onnxruntime-cpu"):
        done = graphkiln("predict", bundle, file, *flags, "--backend", backend, "--json", check=False)
        assert done.returncode in (0, 3)
        answers |= {} if done.returncode else {backend: list(map(json.loads, done.stdout.splitlines()))}
    (folder / "predict.json").write_text(json.dumps({"input": file, "flags": flags, "answers": answers}) + "\n")


def main(release: Path, tasks: list[str]) -> None:
    release.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs(np.random.default_rng(0))
        for task in tasks:
            record(task, release / task)
    graphkiln("triton", release / "graph-classification/model.kiln", "--out", release / "triton", "--name", "stored")
    shutil.copy(ROOT / "examples/own_loop.py", release)
    files = sorted(file for file in release.rglob("*") if file.is_file())
    sums = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(release)}\n" for file in files]
    (release / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(TASKS))

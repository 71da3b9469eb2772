"""Chemprop 2's defaults on ESOL, BBBP and Tox21, each with the three splits in its columns split0 to split2.

    python -m venv build/chemprop && build/chemprop/bin/pip install chemprop==2.3.1
    build/chemprop/bin/python figures/chemprop_defaults.py "$GRAPHKILN_DATA/molecules"

It imports nothing of graphkiln. Each run is added to the results when it ends, and one that is there is not repeated.
Times leave out the imports. A run that shared its CPUs is marked `busy`, and its times are no timings.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

SETS = {  # The file, the task, and a pattern for the targets' columns.
    "esol": ("esol.csv", "regression", "^measured log solubility"),
    "bbbp": ("bbbp.csv", "classification", "^p_np$"),
    "tox21": ("tox21.csv.gz", "classification", "^(NR|SR)-"),
}
SPLITS = ("split0", "split1", "split2")


def chemprop(*arguments: object) -> tuple[float, float]:
    """Chemprop's own command line, in this process. Returns the seconds of CPU time and on the clock."""
    from chemprop.cli.main import main

    cpu, clock = time.process_time(), time.perf_counter()
    with patch.object(sys, "argv", ["chemprop", *map(str, arguments), "-s", "smiles", "--accelerator", "cpu", "-q"]):
        main()
    return time.process_time() - cpu, time.perf_counter() - clock


def scores(task: str, truth: np.ndarray, answers: np.ndarray) -> dict[str, Any]:
    """Both are (molecules, targets). Each measure is the mean over the targets, without the blanks."""
    from sklearn import metrics

    measures = (
        {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
        if task == "regression"
        else {"roc_auc": metrics.roc_auc_score, "pr_auc": metrics.average_precision_score}
    )
    known = [(y[~np.isnan(y)], answer[~np.isnan(y)]) for y, answer in zip(truth.T, answers.T, strict=True)]
    means = {name: np.mean([measure(*pair) for pair in known]) for name, measure in measures.items()}
    return {"molecules": len(truth)} | {name: round(float(mean), 4) for name, mean in means.items()}


def run(data: Path, name: str, split: str, folder: Path) -> dict[str, Any]:
    import pandas as pd
    import torch
    from rdkit import Chem

    file, task, pattern = SETS[name]
    whole = pd.read_csv(data / file)
    targets = list(whole.filter(regex=pattern))
    # Chemprop stops at a SMILES that RDKit cannot read, and knows validation only as "val".
    table = whole[[Chem.MolFromSmiles(smiles) is not None for smiles in whole["smiles"]]]
    table = table[["smiles", *targets, split]].replace({split: {"validation": "val"}})
    table.to_csv(labelled := folder / "labelled.csv", index=False)
    table[["smiles"]].to_csv(bare := folder / "smiles.csv", index=False)

    columns = ["--target-columns", *targets, "--splits-column", split]
    cpu, clock = chemprop("train", "-i", labelled, "-o", folder, "-t", task, *columns, "--pytorch-seed", 0)
    out = folder / "answers.csv"
    predict_cpu, predict_clock = chemprop("predict", "-i", bare, "-o", out, "--model-paths", folder / "model_0/best.pt")
    truth, answers = table[targets].to_numpy(float), pd.read_csv(out)[targets].to_numpy(float)
    parts = {"validation": (table[split] == "val").to_numpy(), "test": (table[split] == "test").to_numpy()}
    return {part: scores(task, truth[rows], answers[rows]) for part, rows in parts.items()} | {
        "unreadable": len(whole) - len(table),
        "versions": {package: version(package) for package in ("chemprop", "torch", "rdkit")},
        "times": {
            "busy": os.getloadavg()[1] > torch.get_num_threads() + 0.5 or clock > 1.1 * cpu,
            "threads": torch.get_num_threads(),
            "training_cpu_seconds": round(cpu, 1),
            "training_seconds": round(clock, 1),
            # Of the whole set, from a CSV of SMILES to a CSV of answers, with the loading of the model.
            "molecules_a_cpu_second": round(len(table) / predict_cpu),
            "molecules_a_second": round(len(table) / predict_clock),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the three tables")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS), help="the data sets to run")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".json"), help="the file of results")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name in options.sets:
        for split in SPLITS:
            if split not in results.setdefault(name, {}):
                with tempfile.TemporaryDirectory() as folder:
                    results[name][split] = run(options.data, name, split, Path(folder))
                draft = options.results.with_suffix(".partial")
                draft.write_text(json.dumps(results, indent=1) + "\n")
                draft.replace(options.results)
    for name in options.sets:
        measure = "rmse" if SETS[name][1] == "regression" else "roc_auc"
        values = [results[name][split]["test"][measure] for split in SPLITS]
        print(f"{name}: test {measure} {np.mean(values):.3f}, the mean of {values}")


if __name__ == "__main__":
    main()

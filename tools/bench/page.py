"""The benchmark's figures as the tables and the chart of the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.tools.bench.contenders import COMPILED, EAGER, PLAIN_ONNX
from graphkiln.tools.plots import panels

_PORTABLE = "onnxruntime-cpu"
_DETAILS = {
    "p50, ms": "{p50_ms:.2f}",
    "p99": "{p99_ms:.2f}",
    "max": "{max_ms:.1f}",
    "of it encoding": "{encoding_p50_ms:.2f}",
    "items/s (batch)": "{items_per_second:,.0f} ({batch})",
    "GFLOP an item": "{gflop_an_item:.2f}",
    "of peak": "{share_of_peak:.0%}",
    "first answer, s": "{first_answer_s:.2f}",
    "peak MB": "{peak_mb:.0f}",
}


def write_page(runs: dict[str, Any], root: Path) -> str:
    """Replace the marked parts of the README and docs/speed.md, draw the chart, and return the headline table."""
    rows = []
    for name, run in runs.items():
        ours, lower, peers = _parts(run)
        portable = next(row for row in run["results"] if row["name"] == _PORTABLE)
        ratios = [f"{peer['mean_ms'] / ours['mean_ms']:.1f}" if peer else "" for peer in peers]
        untimed = "refused" if run.get("refused") else ""
        lowered = f"{lower['speedup']:.1f} in {lower['precision']}" if lower else untimed
        rows.append([name, *(f"{row['p50_ms']:.2f} ms" for row in (ours, portable)), *ratios, lowered])
        if unit := run.get("batch_unit"):
            ratios = [f"{ours['items_per_second'] / peer['items_per_second']:.1f}" if peer else "" for peer in peers]
            rates = [f"{row['items_per_second']:,.0f} {unit}/s" for row in (ours, portable)]
            rows.append([f"{name}, each side's best batch", *rates, *ratios, ""])
    last = list(runs.values())[-1]
    header = ["work", f"`{last['auto']}`, fp32", f"`{_PORTABLE}`", "times eager PyTorch", f"times `{COMPILED}`"]
    machine = ", ".join(f"{k} {v}" for k, v in last["machine"].items() if k in ("python", "torch") or "onnx" in k)
    headline = _table([*header, f"times {PLAIN_ONNX}", "lower precision, times eager"], rows)
    headline += f"\n\n{last['threads']} cores of an {last['machine']['cpu']}; {machine}."

    details = [
        [name, row["name"] + f", {row['precision']}" * (row["precision"] != "fp32"), f"{row['speedup']:.1f}"]
        + [form.format(**row) if row[form[1:].partition(":")[0]] is not None else "" for form in _DETAILS.values()]
        for name, run in runs.items()
        for row in run["results"]
    ]
    peaks = {
        name: max(run["peak_gflops"].get(name, 0) for run in runs.values())
        for r in runs.values()
        for name in r["peak_gflops"]
    }
    full = _table(["work", "run by", "times eager", *_DETAILS], details)
    full += (
        "\n\nThe measured peak, in GFLOP/s: " + ", ".join(f"{name} {rate:.0f}" for name, rate in peaks.items()) + "."
    )
    _replace(root / "README.md", headline)
    _replace(root / "docs/speed.md", full)
    _chart(runs, root / "docs/speed.png")
    return headline


def _parts(run: dict[str, Any]) -> tuple[Any, Any, list[Any]]:
    """The rows of `auto` in fp32, of the lower precision, and of the peers."""
    fp32 = {row["name"]: row for row in run["results"] if row["precision"] == "fp32"}
    lower = next((row for row in run["results"] if row["precision"] != "fp32"), None)
    peers = [fp32.get(name) or fp32.get(f"{name} on the GPU") for name in (EAGER, COMPILED, PLAIN_ONNX)]
    return fp32[run["auto"]], lower, peers


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _replace(file: Path, text: str) -> None:
    marked = re.compile(r"(?<=<!-- make bench -->\n).*?(?=<!-- end -->)", re.DOTALL)
    file.write_text(marked.sub(lambda _: text + "\n", file.read_text("utf-8")), "utf-8")


def _chart(runs: dict[str, Any], file: Path) -> None:
    labels = EAGER, COMPILED, PLAIN_ONNX, "graphkiln, fp32", "graphkiln, lower precision"
    columns = [[*peers, ours, lower] for ours, lower, peers in map(_parts, runs.values())]
    with panels(file, 1, size=(9, 3.6)) as [axis]:
        for k, (label, colour) in enumerate(zip(labels, ("0.8", "0.6", "0.4", "C0", "C1"), strict=True)):
            heights = [column[k]["speedup"] if column[k] else np.nan for column in columns]
            if np.isnan(heights).all():
                continue
            bars = axis.bar(np.arange(len(runs)) + 0.17 * (k - 2), heights, 0.16, label=label, color=colour, zorder=2)
            axis.bar_label(bars, fmt="%.1f", fontsize=8)
        axis.set(xticks=range(len(runs)), xticklabels=list(runs), ylabel="times eager PyTorch, at batch 1")
        axis.margins(y=0.1)
        axis.xaxis.grid(False)
        axis.legend(fontsize="small")

"""The benchmark's figures as the tables and the chart of the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.tools.bench.contenders import COMPILED, EAGER, OPENVINO, PLAIN_ONNX
from graphkiln.tools.plots import panels

_PORTABLE = "onnxruntime-cpu"
_PEERS = EAGER, COMPILED, PLAIN_ONNX, OPENVINO
_DETAILS = {
    "median, ms": "{p50_ms:.2f}",
    "p99, ms": "{p99_ms:.2f}",
    "first answer, s": "{first_answer_s:.2f}",
    "peak MB": "{peak_mb:.0f}",
}


def write_page(runs: dict[str, Any], root: Path) -> str:
    """Replace the marked part of docs/speed.md, draw the chart, and return the headline table."""
    rows = []
    for name, run in runs.items():
        ours, lower, peers = _parts(run)
        portable = next(row for row in run["results"] if row["name"] == _PORTABLE)
        ratios = [f"{peer['mean_ms'] / ours['mean_ms']:.1f}" if peer else "" for peer in peers]
        timed = [f"{row['speedup']:.1f} in {row['precision']}" for row in lower]
        lowered = ", ".join([*timed, *(f"{precision} refused" for precision in run.get("refused", ()))])
        rows.append([name, *(f"{row['p50_ms']:.2f} ms" for row in (ours, portable)), *ratios, lowered])
        if unit := run.get("batch_unit"):
            ratios = [f"{ours['items_per_second'] / peer['items_per_second']:.1f}" if peer else "" for peer in peers]
            rates = [f"{row['items_per_second']:,.0f} {unit}/s" for row in (ours, portable)]
            rows.append([f"{name}, each side's best batch", *rates, *ratios, ""])
    last = list(runs.values())[-1]
    header = ["work", f"`{last['auto']}`, fp32", f"`{_PORTABLE}`", "times eager PyTorch", f"times `{COMPILED}`"]
    shown = "python", "torch", "openvino"
    machine = ", ".join(f"{k} {v}" for k, v in last["machine"].items() if k in shown or "onnx" in k)
    headline = _table([*header, f"times {PLAIN_ONNX}", f"times {OPENVINO}", "lower precision, times eager"], rows)
    headline += f"\n\n{last['threads']} cores of an {last['machine']['cpu']}; {machine}."

    details = [
        [name, row["name"]]
        + [form.format(**row) if row[form[1:].partition(":")[0]] is not None else "" for form in _DETAILS.values()]
        for name, run in runs.items()
        for row in run["results"]
        if row["precision"] == "fp32" and row["name"] in (run["auto"], EAGER)
    ]
    full = headline + "\n\nThe next table adds the slowest percent of calls (p99), the start-up and the memory.\n\n"
    full += _table(["work", "run by", *_DETAILS], details)
    scaled = [
        [name, row["name"], f"{row['items']:,}", f"{row['answering_s']:.2f}", f"{row['peak_mb'] or np.nan:.0f}"]
        for name, run in runs.items()
        for row in sorted(run.get("scaled", ()), key=lambda row: row["name"])
    ]
    if scaled:
        full += "\n\nThese are whole lists in one call:\n\n"
        full += _table(["work", "run by", "items in one call", "seconds", "peak MB"], scaled)
    _replace(root / "docs/speed.md", full)
    _chart(runs, root / "docs/speed.png")
    return headline


def _parts(run: dict[str, Any]) -> tuple[Any, list[Any], list[Any]]:
    """The rows of `auto` in fp32, of the lower precisions, and of the peers."""
    fp32 = {row["name"]: row for row in run["results"] if row["precision"] == "fp32"}
    lower = [row for row in run["results"] if row["precision"] != "fp32"]
    peers = [fp32.get(name) or fp32.get(f"{name} on the GPU") for name in _PEERS]
    return fp32[run["auto"]], lower, peers


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _replace(file: Path, text: str) -> None:
    marked = re.compile(r"(?<=<!-- make bench -->\n).*?(?=<!-- end -->)", re.DOTALL)
    file.write_text(marked.sub(lambda _: text + "\n", file.read_text("utf-8")), "utf-8")


def _chart(runs: dict[str, Any], file: Path) -> None:
    labels = *_PEERS, "graphkiln, fp32", "graphkiln, best lower precision"
    columns: list[list[Any]] = [
        [*peers, ours, max(lower, key=lambda row: row["speedup"], default=None)]
        for ours, lower, peers in map(_parts, runs.values())
    ]
    with panels(file, 1, size=(12, 3.8)) as [axis]:
        for k, (label, colour) in enumerate(zip(labels, ("0.85", "0.7", "0.55", "0.35", "C0", "C1"), strict=True)):
            heights = [column[k]["speedup"] if column[k] else np.nan for column in columns]
            if np.isnan(heights).all():
                continue
            bars = axis.bar(np.arange(len(runs)) + 0.15 * (k - 2.5), heights, 0.14, label=label, color=colour, zorder=2)
            axis.bar_label(bars, fmt="%.1f", fontsize=7)
        axis.set(
            yscale="log", xticks=range(len(runs)), xticklabels=list(runs), ylabel="times eager PyTorch, at batch 1"
        )
        axis.yaxis.set_major_formatter("{x:g}")
        axis.margins(y=0.1)
        axis.xaxis.grid(False)
        axis.legend(fontsize="small")

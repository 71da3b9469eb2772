"""A comparison of two bundles for people: as one page of HTML, or as Markdown for a pull request."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from graphkiln.runtime.releases.changes import CONFIDENCE, Metric
from graphkiln.runtime.releases.comparison import Comparison
from graphkiln.tools.formatting import shown
from graphkiln.tools.gate.markup import dots, figure, page, status, table, text

_ON_A_PAGE, _IN_A_SUMMARY, _DOTS = 500, 20, 400


def changed_items(result: Comparison, most: int) -> tuple[str, list[dict[str, Any]]]:
    """A heading, and a row for each of the first items. Those that got worse come first."""
    changes = sorted(result.changes, key=lambda each: each.effect != "worse")[:most]
    rows = [
        {"id": x.id, "old": x.old, "new": x.new, "decisions changed": x.decisions * (not x.old) or ""}
        | {"effect": x.effect, "held out": "yes" * x.held_out, "moved by": float(f"{x.size:.2g}")}
        for x in changes
    ]
    used = [key for key in rows[0] if any(row[key] != "" for row in rows)] if rows else []
    heading = "Items with another decision" if any(each.decisions for each in changes) else "Items that moved most"
    heading += f" (the first {most} of {len(result.changes)})" * (len(result.changes) > most)
    return heading, [{key: row[key] for key in used} for row in rows]


def as_html(result: Comparison) -> str:
    heading, rows = changed_items(result, _ON_A_PAGE)
    checks = ([text(each.name), status(each.status), text(each.message)] for each in result.checks)
    parts = [table(["check", "result", ""], checks, "failures"), f'<div class="plots">{"".join(_plots(result))}</div>']
    if rows:
        parts += [f"<h2>{heading}</h2>", table(list(rows[0]), (list(map(text, row.values())) for row in rows))]
    if result.record:
        parts += ["<h2>Record</h2>", table([], (list(map(text, pair)) for pair in result.record.items()), "failures")]
    title = f"{result.new} in place of {result.old}"
    return page(f"Comparison {result.status}: {title}", f"Comparison {status(result.status)}: {text(title)}", parts)


def as_markdown(result: Comparison) -> str:
    def markdown_table(rows: Sequence[dict[str, Any]]) -> list[str]:
        lines = [rows[0].keys(), ["---"] * len(rows[0]), *(map(_plain, row.values()) for row in rows)]
        return ["", *(f"| {' | '.join(cells)} |" for cells in lines)]

    heading, rows = changed_items(result, _IN_A_SUMMARY)
    lines = [f"## Comparison {result.status}: {_plain(result.new)} in place of {_plain(result.old)}"]
    lines += markdown_table([{"check": x.name, "result": x.status, "finding": x.message} for x in result.checks])
    return "\n".join(lines + (["", f"### {heading}", *markdown_table(rows)] if rows else []))


def _plain(value: object) -> str:
    """Escape a user's text, so that Markdown makes no markup, link or mention of it."""
    escaped = re.sub(r"[\\`*\[\]<>|~&!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", shown(value).replace("\n", " "))
    return re.sub(r"[@#]|:(?=\S)|(?<=www)\.", "\\g<0>&#8203;", escaped)


def _plots(result: Comparison) -> Iterator[str]:
    if bounded := [each for each in result.metrics if each.old and math.isfinite(each.low)]:
        yield _intervals(bounded, {each.name for each in result.checks if each.status == "failed"})
    if sizes := sorted(size for size in result.sizes if math.isfinite(size)):
        points = [(f"{size:.2g}", size, False) for size in sizes[:: -max(1, len(sizes) // _DOTS)][::-1]]
        yield dots("How far each item's outputs moved, in standard deviations, sorted", points, range(-6, 2, 2))
    if result.latencies:
        pairs = sorted(zip(*(each.items_ms for each in result.latencies), strict=True))
        points = [
            (f"{side}: {ms:.3g} ms", ms, side == "new")
            for pair in pairs
            for side, ms in zip(("old", "new"), pair, strict=True)
        ]
        logs = [math.log10(ms) for _, ms, _ in points]
        powers = range(math.floor(min(logs)), math.floor(max(logs)) + 1)
        yield dots("Milliseconds for each timed item: the old in green, and the new in red", points, powers)


def _intervals(metrics: Sequence[Metric], failed: set[str]) -> str:
    shares = [[x / abs(each.old) for x in (each.low, each.new - each.old, each.high)] for each in metrics]
    reach, bottom = max(0.05, *(abs(x) for own in shares for x in own)), 24 * len(metrics) + 4
    marks = [f'<line x1="320" x2="320" y1="0" y2="{bottom}"/>']
    marks += [
        f'<text x="{320 + 140 * k}" y="{bottom + 14}" text-anchor="middle">{k * reach:+.0%}</text>' for k in (-1, 0, 1)
    ]
    for k, (each, own) in enumerate(zip(metrics, shares, strict=True)):
        (left, middle, right), y = (round(320 + 140 * x / reach, 1) for x in own), 24 * k + 14
        marks.append(f'<text x="0" y="{y + 4}">{text(each.name[:30])}</text>')
        marks.append(f'<line class="interval" x1="{left}" x2="{right}" y1="{y}" y2="{y}"/>')
        marks.append(f'<circle class="{"over" if each.name in failed else "within"}" cx="{middle}" cy="{y}" r="4"/>')
    return figure(f"Each error's change, with its {CONFIDENCE:.0%} interval. To the right is worse", marks, bottom + 20)

"""A verification as one HTML file, with no script and nothing to fetch. The plots are SVG, so the base install does."""

import html
import math
from collections.abc import Iterable, Sequence

from graphkiln.runtime.backends import NotRun
from graphkiln.runtime.parity.audit import Audit
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.comparison import FP32_TOLERANCE
from graphkiln.runtime.parity.verification import Verification
from graphkiln.tools.formatting import shown

_STYLE = """
:root { color-scheme: light dark; --good: #1f8a4c; --bad: #d6362f; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { overflow-wrap: anywhere } h2 { margin-top: 2.5rem }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid var(--faint) }
td:nth-child(-n + 3) { white-space: nowrap }
.failures td { white-space: normal; overflow-wrap: anywhere; min-width: 4rem }
.passed { color: var(--good); font-weight: 600 } .failed { color: var(--bad); font-weight: 600 }
.plots { display: flex; flex-wrap: wrap; gap: 1rem } figure { margin: 0; flex: 1 1 22rem }
svg text { fill: currentColor; font-size: 11px } line { stroke: var(--faint) } line.limit { stroke: var(--bad) }
circle { fill: var(--good); opacity: .75 } circle.over { fill: var(--bad) }
"""
_LOWEST, _HIGHEST = -9, 1  # Powers of ten. Errors beyond them are drawn on the border.


def as_html(result: Verification) -> str:
    ran = [each for each in result.results if isinstance(each, ParityReport)]
    rows = [
        [_text(each.backend), _text(each.precision), _status(each.status), _text(_summary(each))]
        for each in sorted(
            result.results, key=lambda each: ("failed", "passed", "emulated", "not run").index(each.status)
        )
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Parity {result.status}: {_text(result.bundle)}</title><style>{_STYLE}</style>",
            f"<h1>Parity {_status(result.status)}: {_text(result.bundle)}</h1>",
            *(f'<p class="failed">{_text(problem)}</p>' for problem in result.problems),
            _table(["backend", "precision", "result", ""], rows),
            *([_record(result.audit)] if result.audit else []),
            "<p>Errors are shares of each output's standard deviation over the cases.</p>",
            *map(_section, sorted(ran, key=lambda each: each.passed)),
            "</html>",
        ]
    )


def _record(audit: Audit) -> str:
    facts = {
        "date": audit.date,
        "SHA-256 of the bundle's manifest.json": audit.bundle_sha256,
        "SHA-256 of the source's weights": audit.source_sha256,
        "compared with": audit.reference,
        "versions": audit.versions,
        "hardware": audit.hardware,
    }
    rows = ([_text(name), _text(value)] for name, value in facts.items() if value)
    left = "".join(f"<li>{_text(each)}</li>" for each in audit.not_checked)
    return f"<h2>Record</h2>{_table([], rows, 'failures')}<h2>Not checked</h2><ul>{left}</ul>"


def _summary(result: ParityReport | NotRun) -> str:
    if isinstance(result, NotRun):
        return result.reason
    return f"{result.cases} cases in {result.buckets} buckets; the largest error is {result.max_error:.2g}"


def _section(report: ParityReport) -> str:
    parts = [f"<h2>{_text(report.backend)} in {_text(report.precision)}: {_status(report.status)}</h2>"]
    parts.append(f"<p>Required: {_text(report.criterion)}.</p>")
    limit = FP32_TOLERANCE if report.precision == "fp32" else None
    cases = [(f"{error:.2g}", error) for error in sorted(report.case_errors)]
    buckets = [(f"{name}: {error:.2g}", error) for name, error in report.bucket_errors.items()]
    plots = (
        _plot("Each case's largest error, sorted", cases, limit),
        _plot("Each bucket's (point for its name)", buckets, limit),
    )
    parts.append(f'<div class="plots">{"".join(plots)}</div>')
    if report.task_errors:
        errors = ([_text(name), _text(e.bundle), _text(e.original)] for name, e in report.task_errors.items())
        parts.append(_table(["the task's error", "this bundle", "the original"], errors))
    if report.failures:
        rows = ([_text(x) for x in (f.case, f.bucket, f.block, f.message, f.input)] for f in report.failures)
        parts.append(_table(["case", "bucket", "first diverging block", "what is wrong", "input"], rows, "failures"))
    return "\n".join(parts)


def _plot(caption: str, points: Sequence[tuple[str, float]], limit: float | None) -> str:
    def height(error: float) -> float:
        power = min(max(math.log10(error) if error else _LOWEST, _LOWEST), _HIGHEST)
        return round(10 + 180 * (_HIGHEST - power) / (_HIGHEST - _LOWEST), 1)

    marks = []
    for power in range(_LOWEST + 1, _HIGHEST, 2):
        y = height(10.0**power)
        marks.append(f'<line x1="40" x2="480" y1="{y}" y2="{y}"/><text x="0" y="{y + 4}">1e{power}</text>')
    if limit:
        y = height(limit)
        marks.append(f'<line class="limit" x1="40" x2="480" y1="{y}" y2="{y}"/><text x="44" y="{y - 4}">limit</text>')
    for k, (title, error) in enumerate(points):
        kind = "over" if error > (limit or 1e300) else "within"
        x, radius = 40 + 440 * (k + 0.5) / len(points), 2 if len(points) > 60 else 4
        place = f'cx="{x:.1f}" cy="{height(error)}" r="{radius}"'
        marks.append(f'<circle class="{kind}" {place}><title>{_text(title)}</title></circle>')
    picture = f'<svg viewBox="0 0 480 200" role="img" aria-label="{_text(caption)}">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{_text(caption)}</figcaption>{picture}</figure>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table class="{kind}"><tr>{head}</tr>{body}</table></div>'


def _status(status: str) -> str:
    return f'<span class="{status}">{status}</span>'


def _text(value: object) -> str:
    return html.escape(shown(value))

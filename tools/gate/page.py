"""A verification as one page of HTML."""

from collections.abc import Sequence

from graphkiln.runtime.backends import NotRun
from graphkiln.runtime.parity.audit import Audit
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.verification import Verification
from graphkiln.runtime.store.golden import FP32_TOLERANCE
from graphkiln.tools.gate.markup import dots, page, status, table, text


def as_html(result: Verification) -> str:
    ran = [each for each in result.results if isinstance(each, ParityReport)]
    rows = [
        [text(each.backend), text(each.precision), status(each.status), text(_summary(each))]
        for each in sorted(
            result.results, key=lambda each: ("failed", "passed", "emulated", "not run").index(each.status)
        )
    ]
    return page(
        f"Parity {result.status}: {result.bundle}",
        f"Parity {status(result.status)}: {text(result.bundle)}",
        [
            *(f'<p class="failed">{text(problem)}</p>' for problem in result.problems),
            table(["backend", "precision", "result", ""], rows),
            *([_record(result.audit)] if result.audit else []),
            "<p>Errors are shares of each output's standard deviation over the cases.</p>",
            *map(_section, sorted(ran, key=lambda each: each.passed)),
        ],
    )


def _record(audit: Audit) -> str:
    facts = {
        "date": audit.date,
        "SHA-256 of the bundle's manifest.json": audit.bundle_sha256,
        "SHA-256 of the source's weights": audit.source_sha256,
        "SHA-256 of the ONNX file": audit.file_sha256,
        "compared with": audit.reference,
        "versions": audit.versions,
        "hardware": audit.hardware,
    }
    rows = ([text(name), text(value)] for name, value in facts.items() if value)
    claims = {"Exact": audit.exact, "Tested": audit.tested, "Not checked": audit.not_checked}
    items = {name: "".join(f"<li>{text(each)}</li>" for each in own) for name, own in claims.items() if own}
    lists = (f"<h2>{name}</h2><ul>{own}</ul>" for name, own in items.items())
    return f"<h2>Record</h2>{table([], rows, 'failures')}{''.join(lists)}"


def _summary(result: ParityReport | NotRun) -> str:
    if isinstance(result, NotRun):
        return result.reason
    return f"{result.cases} cases in {result.buckets} buckets; the largest error is {result.max_error:.2g}"


def _section(report: ParityReport) -> str:
    parts = [f"<h2>{text(report.backend)} in {text(report.precision)}: {status(report.status)}</h2>"]
    parts.append(f"<p>Required: {text(report.criterion)}.</p>")
    limit = FP32_TOLERANCE if report.precision == "fp32" else None
    cases = [(f"{error:.2g}", error) for error in sorted(report.case_errors)]
    buckets = [(f"{name}: {error:.2g}", error) for name, error in report.bucket_errors.items()]
    plots = (
        _plot("Each case's largest error, sorted", cases, limit),
        _plot("Each bucket's (point for its name)", buckets, limit),
    )
    parts.append(f'<div class="plots">{"".join(plots)}</div>')
    if report.task_errors:
        errors = ([text(name), text(e.bundle), text(e.original)] for name, e in report.task_errors.items())
        parts.append(table(["the task's error", "this bundle", "the original"], errors))
    if report.failures:
        rows = ([text(x) for x in (f.case, f.bucket, f.block, f.message, f.input)] for f in report.failures)
        parts.append(table(["case", "bucket", "first diverging block", "what is wrong", "input"], rows, "failures"))
    return "\n".join(parts)


def _plot(caption: str, points: Sequence[tuple[str, float]], limit: float | None) -> str:
    return dots(caption, [(title, error, error > (limit or 1e300)) for title, error in points], range(-9, 1, 2), limit)

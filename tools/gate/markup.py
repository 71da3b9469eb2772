"""The parts of a report as one HTML file, with no script and nothing to fetch. The plots need no library."""

import html
import math
from collections.abc import Iterable, Sequence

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
line.interval { stroke: currentColor; stroke-width: 2 }
circle { fill: var(--good); opacity: .75 } circle.over { fill: var(--bad) }
"""


def page(title: str, heading: str, parts: Iterable[str]) -> str:
    head = '<!doctype html><html lang="en"><meta charset="utf-8">'
    head += '<meta name="viewport" content="width=device-width, initial-scale=1">'
    return "\n".join(
        [head, f"<title>{text(title)}</title><style>{_STYLE}</style>", f"<h1>{heading}</h1>", *parts, "</html>"]
    )


def figure(caption: str, marks: Iterable[str], height: int = 200) -> str:
    picture = f'<svg viewBox="0 0 480 {height}" role="img" aria-label="{text(caption)}">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{text(caption)}</figcaption>{picture}</figure>"


def dots(caption: str, points: Sequence[tuple[str, float, bool]], powers: range, limit: float | None = None) -> str:
    """A dot plot. A point is (title, value, highlighted). Values beyond the `powers` of ten lie on the border."""
    lowest, highest = powers.start, powers.stop

    def height(value: float) -> float:
        power = min(max(math.log10(value) if value > 0 else lowest, lowest), highest)
        return round(10 + 180 * (highest - power) / (highest - lowest), 1)

    marks = []
    for power in range(lowest + powers.step - 1, highest + 1, powers.step):
        y = height(10.0**power)
        marks.append(f'<line x1="40" x2="480" y1="{y}" y2="{y}"/><text x="0" y="{y + 4}">{10.0**power:g}</text>')
    if limit:
        y = height(limit)
        marks.append(f'<line class="limit" x1="40" x2="480" y1="{y}" y2="{y}"/><text x="44" y="{y - 4}">limit</text>')
    for k, (title, value, marked) in enumerate(points):
        x, radius = 40 + 440 * (k + 0.5) / len(points), 2 if len(points) > 60 else 4
        place = f'cx="{x:.1f}" cy="{height(value)}" r="{radius}"'
        marks.append(f'<circle class="{"over" if marked else "within"}" {place}><title>{text(title)}</title></circle>')
    return figure(caption, marks)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    head = "".join(f"<th>{text(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table class="{kind}"><tr>{head}</tr>{body}</table></div>'


def status(word: str) -> str:
    return f'<span class="{word}">{word}</span>'


def text(value: object) -> str:
    return html.escape(shown(value))

"""Results go to stdout, as text or JSON; progress and warnings go to stderr."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from graphkiln.runtime.progress import Report
from graphkiln.tools.formatting import shown, to_json

_LOG_EVERY_SECONDS = 10


def say(text: str = "") -> None:
    print(shown(text))


def complain(kind: str, message: str) -> None:
    print(f"{kind}: {shown(message)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(to_json(value), indent=2))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(box=None, pad_edge=False)
    for column in columns:
        numbers = all(isinstance(row.get(column), int | float | None) for row in rows)
        table.add_column(Text(shown(column).replace("_", " ")), justify="right" if numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(shown(row.get(column))) for column in columns))
    Console(width=None if sys.stdout.isatty() else 400).print(table)


def print_fields(fields: Iterable[tuple[str, Any]]) -> None:
    for name, value in fields:
        print(f"{shown(name).replace('_', ' ') + ':':<16} {shown(value)}")


@contextmanager
def progress() -> Iterator[Report]:
    """A bar on a terminal; in a log, a line every few seconds."""
    if not sys.stderr.isatty():
        last = [time.monotonic()]

        def log(what: str, done: int, total: int) -> None:
            if time.monotonic() - last[0] > _LOG_EVERY_SECONDS:
                last[0] = time.monotonic()
                print(f"{shown(what)} ({done}/{total})", file=sys.stderr)

        yield log
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda what, done, total: bar.update(task, description=shown(what), completed=done, total=total)

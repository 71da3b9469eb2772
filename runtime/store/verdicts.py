"""Which backend has passed the gate in which precision, and on what kind of CPU."""

import dataclasses
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.schema import parse

_NOTES = ".verdicts.json"  # Hidden, so no part of the bundle: what `verify` has found on other kinds of CPU.


@dataclass(frozen=True)
class Verdict:
    backend: str
    precision: str
    cpu: str  # Its kind: the instructions on which a lower precision's arithmetic depends.
    passed: bool
    reason: str = ""  # The first failure.


def read_notes(bundle: Path, digest: str) -> tuple[Verdict, ...]:
    with suppress(OSError, ValueError, InputError):
        return parse(dict[str, tuple[Verdict, ...]], json.loads((bundle / _NOTES).read_bytes())).get(digest, ())
    return ()


def write_notes(bundle: Path, digest: str, verdicts: Iterable[Verdict]) -> None:
    """A bundle that is read-only keeps none."""
    with suppress(OSError):
        (bundle / _NOTES).write_text(json.dumps({digest: [dataclasses.asdict(each) for each in verdicts]}))

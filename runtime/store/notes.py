"""The results of the parity checks that have run on a bundle since its export. They are not part of the bundle.

All are kept in the user's cache, since a bundle may be read-only. A failure is kept in the bundle's folder too, where
other users and containers find it.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.manifest import NAME, sha256
from graphkiln.runtime.store.verdicts import Verdict


@dataclass(frozen=True)
class Note(Verdict):
    software: str = ""  # A pass holds only for the same versions and engines.
    # True for the user's data, false for golden cases. A pass on one clears no failure on the other.
    on_data: bool = False
    time: float = 0.0


def read_notes(bundle: Bundle) -> list[Note]:
    """The latest note for each backend, precision, device and kind of cases."""
    notes = sorted((note for file in _files(bundle) for note in _read(file, bundle)), key=lambda note: note.time)
    return list({_subject(note): note for note in notes}.values())


def write_note(bundle: Bundle, note: Note) -> None:
    beside, *cached = _files(bundle)
    for file in [beside, *cached] if beside.exists() or not note.passed else cached:
        kept = [each for each in _read(file, bundle) if _subject(each) != _subject(note)]
        with suppress(OSError, InputError), publish(file, force=True, folder=False) as draft:
            draft.write_text(json.dumps({bundle.digest: [dataclasses.asdict(each) for each in (*kept, note)]}))


def _subject(note: Note) -> tuple[object, ...]:
    return note.backend, note.precision, note.cpu, note.on_data


def _files(bundle: Bundle) -> Iterator[Path]:
    yield bundle.path / ".verdicts.json"
    with suppress(RuntimeError):  # The user has no home.
        cache = os.environ.get("GRAPHKILN_CACHE") or Path.home() / ".cache/graphkiln"
        yield Path(cache, "verdicts", f"{sha256(bundle.path / NAME)}.json")


def _read(file: Path, bundle: Bundle) -> tuple[Note, ...]:
    with suppress(OSError, ValueError, InputError):
        return parse(dict[str, tuple[Note, ...]], json.loads(file.read_bytes())).get(bundle.digest, ())
    return ()

"""What readers take and give."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from graphkiln.runtime.errors import InputError


@dataclass(frozen=True)
class Record:
    """One item of a file, with its label if the file has one."""

    item: Any
    target: Any = None
    id: str | int = 0  # The file's own id, or the item's position from 0.
    place: str = "item"  # Where it stands, for messages.


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each field is the command-line flag of the same name."""

    label_map: dict[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    snr_db: float | None = None
    llr: bool = False

    def allow(self, what: str, *names: str) -> None:
        """Refuse any option that is set and is not among `names`, rather than pass over it."""
        for name, default in dataclasses.asdict(ReadOptions()).items():
            if name not in names and getattr(self, name) != default:
                raise InputError(f"--{name.replace('_', '-')} does not apply to {what}; leave it out")

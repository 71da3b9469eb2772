"""One thing that a check has found wrong."""

from dataclasses import dataclass, field
from typing import Any

from graphkiln.runtime.store.bundle import explain_bucket


@dataclass(frozen=True)
class Failure:
    message: str
    case: str | None = None
    bucket: str | None = None
    output: tuple[int, ...] | None = None  # The index of the output that is furthest off.
    block: str | None = None  # The first block that diverges, if the backend can show its blocks.
    input: str | None = None  # The file in which the case's item was saved.
    weight: str | None = None  # The name of a weight that differs from the checkpoint's.
    item: Any = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        parts = ("case", self.case), ("in", self.bucket and explain_bucket(self.bucket))
        place = ", ".join(f"{name} {value}" for name, value in (*parts, ("first diverging block", self.block)) if value)
        return f"{place}: {self.message}" if place else self.message

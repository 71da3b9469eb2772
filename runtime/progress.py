"""How long-running calls tell a caller how far they are."""

from collections.abc import Callable
from typing import TypeAlias

# (what is being done, steps finished, steps in all)
Report: TypeAlias = Callable[[str, int, int], None]


def silent(what: str, done: int, total: int) -> None:
    pass

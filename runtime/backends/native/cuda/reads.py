"""How a kernel reads a value that is stored nowhere: as a tree, which kernels/values.py works out where it is needed.

So a transpose, a gather, a short reduction or a pointwise function costs no launch of its own.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from graphkiln.runtime.backends.native.cuda.launch import Pointer

_ACROSS_ROWS = "moved", "reshape", "diagonal", "fold", "scatter", "stack", "rows", "position", "whole"


@dataclass(frozen=True)
class Term:
    """One term of a row's new number: row // inner % own * stride.

    Each list stands for the product of its lengths. A length of -1 - k stands for the item's rows in slot k.
    """

    inner: list[int]  # Triton takes a tuple apart, and leaves a list as it is.
    own: list[int]
    stride: list[int]


@dataclass(frozen=True)
class Read:
    kind: str
    a: Any = None
    b: Any = None
    c: Any = None
    source: Any = None  # A Pointer; and in a launch, its number among the launch's sources.
    slot: int = 0
    width: int = 0
    number: float = 0
    how: str = ""
    terms: list[Term] = field(default_factory=list)
    more_terms: list[Term] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    @cached_property
    def kinds(self) -> list[str]:
        """The kinds of all nodes in the tree."""
        return [self.kind, *(kind for each in (self.a, self.b, self.c) if each for kind in each.kinds)]

    @property
    def has_a_loop(self) -> bool:
        return not {"fold", "scatter", "stack", "dot"}.isdisjoint(self.kinds)

    @property
    def is_flat(self) -> bool:
        """Whether it needs no knowledge of where an item's rows start."""
        return set(_ACROSS_ROWS).isdisjoint(self.kinds)

    @property
    def is_of_the_input(self) -> bool:
        """Whether it depends only on the input, and so is ready before any kernel has run."""
        return self.is_flat and "stored" not in self.kinds

    def numbered(self, sources: list[Pointer]) -> "Read":
        """Replace each pointer by its place in `sources`, so that launches on other memory share machine code."""
        if self.source and self.source not in sources:
            sources.append(self.source)
        own = {"source": sources.index(self.source), "number": self.source.stride} if self.source else {}
        return replace(self, **own, **{name: x.numbered(sources) for name in "abc" if (x := getattr(self, name))})

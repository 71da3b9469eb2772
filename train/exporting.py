"""What an export needs of a task: shapes to plan buckets by, and items to check them on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.tensors import Dims


class Shapes(ABC):
    @abstractmethod
    def cost(self, form: str, dims: Dims) -> float:
        """One item's time at this shape, in units of about 10 ps: one floating-point operation."""

    def largest(self, seen: Dims, max_nodes: int | None) -> Dims:
        """The first form's shape that holds any item within `max_nodes`, given the largest sizes seen."""
        return seen

    def rounded(self, form: str, dims: Dims) -> Dims:
        """The shape of the smallest bucket worth having for an item of this size."""
        return dims

    def grown(self, form: str, dims: Dims) -> Dims | None:
        """The shape for similar items of the next larger size. None if items do not come in all sizes."""
        return None


class Cases(ABC):
    invented_numbers: ClassVar[float] = np.inf  # The most numbers that all stored invented cases may hold.
    fewest_for_a_spread: ClassVar[int] = 1  # The real items needed to measure the outputs' spread.
    data_holds_items: ClassVar[bool] = True  # A decoder's `--data` is its code, and it draws its own words.

    @abstractmethod
    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        """Real items: all that `--data` holds, or `count` seeded ones if the task makes its own."""

    @abstractmethod
    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        """Items that fill the first form's `shapes` in turn, made from nothing but what the checkpoint holds."""

    @abstractmethod
    def edge_cases(self, items: Sequence[Any], shapes: Sequence[Dims]) -> Iterator[tuple[str, Any]]:
        """Named items that probe the encoder's corners and the limits of `shapes`."""

    def golden(self, network: Any, cases: list[Case], steady: list[bool], *, extend: bool) -> list[Case]:
        """Choose the cases to check: by default, the `steady` ones.

        A decoder keeps the others too, under a looser criterion. With `extend`, it adds cases of a single round.
        """
        return [case for case, kept in zip(cases, steady, strict=True) if kept]

"""The types of a program's values.

A value is rows times channels, for one item, with no batch and no padding. Its type says what a row stands for: `nodes
x nodes: 64` has a row of 64 channels for each pair of nodes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.runtime.errors import BackendUnavailable, InputError

Axis: TypeAlias = str | int  # The name of one of the item's sizes, or a length that is the same for every item.
Axes: TypeAlias = tuple[Axis, ...]

MOST_AXES = 5
_MOST_VALUES = 2**31  # Counts the channels and the axes of fixed length. The kernels index in 32 bits.


class IllTyped(InputError):
    """An operator's operands or weights do not fit."""


class Declined(BackendUnavailable):
    """An operator has no kernel. `what` names it, `place` is its submodule, and `line` is in the user's code."""

    def __init__(self, what: str, place: str = "", line: str = "", remedy: str = "") -> None:
        self.cause, self.remedy = f"{what}, in {explain_place(place)}{line and f', at {line}'}", remedy
        super().__init__(f"there is no kernel for {self.cause}; use ONNX Runtime or TensorRT")


def explain_place(path: str) -> str:
    return f"the submodule `{path}`" if path else "the module's own forward"


def expect(condition: object, rule: str) -> None:
    if not condition:
        raise IllTyped(rule)


@dataclass(frozen=True)
class Type:
    """There is a row for each position along the `axes`, with the last running fastest. With none, there is one row.

    A value holds reals; or if it `indexes` some axes, one whole number in each row, which names one of their rows.
    """

    axes: Axes
    width: int = 1
    indexes: Axes | None = None

    def __post_init__(self) -> None:
        fixed = [self.width, *(axis for axis in self.axes if isinstance(axis, int))]
        expect(len(self.axes) <= MOST_AXES, f"a value has at most {MOST_AXES} axes")
        expect(min(fixed) >= 1 and math.prod(fixed) < _MOST_VALUES, "a width or a length is out of range")

    def __str__(self) -> str:
        rows = " x ".join(map(str, self.axes)) or "item"
        if self.indexes is None:
            return f"{rows}: {self.width}"
        return f"{rows}: index of {' x '.join(map(str, self.indexes)) or 'item'}"


def is_fixed(axes: Axes) -> bool:
    return all(isinstance(axis, int) for axis in axes)


def lengths(axes: Axes, sizes: Mapping[str, int] | None = None) -> tuple[int, ...]:
    return tuple(axis if isinstance(axis, int) else (sizes or {})[axis] for axis in axes)


def rows_of(axes: Axes, sizes: Mapping[str, int] | None = None) -> int:
    return math.prod(lengths(axes, sizes))

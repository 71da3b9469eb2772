"""How the kernels share out their work: the tiles that they take by default, and those that `--tune` tries."""

from dataclasses import dataclass
from typing import Any

FEW_ROWS = 2048  # Up to here a launch's time is its latency, so small tiles spread it over the whole GPU.


@dataclass(frozen=True)
class LinearTile:
    rows: int
    columns: int
    depth: int  # The inputs that one step of its loop takes.
    warps: int
    stages: int  # The steps whose operands are in shared memory, or on their way there.


@dataclass(frozen=True)
class ProductTile:
    side: int  # A thread works on side x side pairs.
    vector: int  # The channels that a thread takes of each pair.
    unroll: int
    warps: int


@dataclass(frozen=True)
class Joins:
    """Whether neighbours share one launch, where they can."""

    first_layers: bool
    read_out: bool


@dataclass(frozen=True)
class Tiles:
    joined: LinearTile  # For m1 and m2, which side by side are twice as wide as m4.
    linear: LinearTile
    product: ProductTile
    joins: Joins


@dataclass(frozen=True)
class Tiling:
    few: Tiles
    many: Tiles


# The defaults were timed on an H100. They fit the shared memory of every GPU since sm 80, which may be only 99 KB.
_LINEAR = {
    ("fp32", "few"): [(64, 32, 32, 4, 3), (64, 64, 32, 4, 3), (64, 16, 64, 4, 4), (64, 32, 64, 4, 3)],
    ("bf16", "few"): [(64, 32, 64, 4, 5), (64, 64, 64, 4, 4), (64, 32, 128, 4, 4), (64, 16, 128, 4, 4)],
    ("fp32", "many"): [(64, 64, 32, 4, 3), (128, 64, 32, 8, 3), (64, 32, 32, 4, 3), (128, 64, 64, 8, 3)],
    ("bf16", "many"): [(128, 128, 64, 8, 3), (128, 128, 32, 8, 4), (128, 128, 64, 4, 3), (128, 256, 64, 8, 3)],
}
_PRODUCT = {
    "few": [(2, 2, 8, 4), (1, 4, 8, 4), (2, 1, 16, 4), (4, 2, 4, 4)],
    "many": [(4, 4, 2, 4), (4, 2, 4, 4), (4, 4, 4, 4)],
}


def candidates(precision: str, rows: str) -> dict[str, list[Any]]:
    """The candidates for each field of Tiles, the default first. `rows` is "few" or "many"."""
    linear = [LinearTile(*tile) for tile in _LINEAR[precision, rows]]
    found: dict[str, list[Any]] = {
        "joined": linear,
        "linear": linear,
        "product": [ProductTile(*tile) for tile in _PRODUCT[rows]],
    }
    if rows == "many":
        return found | {"joins": [Joins(first_layers=False, read_out=False)]}
    return found | {"joins": [Joins(first, last) for first in (True, False) for last in (True, False)]}


def default_tiling(precision: str) -> Tiling:
    return Tiling(*(Tiles(*(own[0] for own in candidates(precision, rows).values())) for rows in ("few", "many")))

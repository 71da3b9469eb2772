"""What export, `verify` and `bench` need of a module that takes tensors of its own. graphkiln does not train it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from torch import Tensor

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.program.types import Axes, rows_of
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.store.golden import INVENTED
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.tensors import Dims, corner, mask_of
from graphkiln.train.task import Task


@dataclass(frozen=True)
class _NoSettings:
    pass


@dataclass(frozen=True)
class TensorTask(Task):
    name: ClassVar[str] = "tensors"
    ModelSettings = DataSettings = EvaluationSettings = _NoSettings
    fewest_for_a_spread = 8
    invented_numbers: ClassVar[float] = 2**19
    signature: TensorCodec
    smallest: dict[str, int] = field(default_factory=dict)
    work: tuple[tuple[Axes, float], ...] = ()  # For each kind of row, the cost of one.
    draw: Any = None  # Invents an item of given sizes. It knows of the examples, and is not stored.
    model: dict[str, Any] = field(default_factory=dict)

    @property
    def codec(self) -> TensorCodec:
        return self.signature

    def storable(self) -> Self:
        return replace(self, draw=None)

    @classmethod
    def _untrained(cls, *_: Any) -> NoReturn:
        raise InputError("graphkiln neither trains nor scores a module that is exported from its own tensors")

    network = prepare = loss = evaluate = _untrained  # type: ignore[assignment]

    def unpadded(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A size of 0 has been padded to 1."""
        if not (masks := {axis: inputs[mask_of(axis)] for axis, least in self.smallest.items() if not least}):
            return inputs
        empty = [axis for axis, mask in masks.items() if not mask.any()]
        shapes = {
            name: [0 if a in empty else None for a in spec.axes] for name, spec in self.codec.forms["dense"].items()
        }
        return {name: x[:, *corner(shapes[name])] for name, x in inputs.items()}  # type: ignore[arg-type]

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        if path is None:
            raise InputError("give --data: a .npz or .jsonl file of the module's arguments")
        return list(self.codec.read(path, options))

    def cost(self, form: str, dims: Dims) -> float:
        return sum(rows_of(axes, dims) * each for axes, each in self.work)

    def largest(self, seen: Dims, max_nodes: int | None) -> Dims:
        """The other sizes grow in proportion to the nodes. One size alone is one fixed shape."""
        if seen == self.smallest:
            require(
                max_nodes in (None, seen.get("nodes")),
                "max_nodes",
                max_nodes,
                "left out, since the examples all have one shape",
            )
            return seen
        nodes = math.ceil(1.25 * seen["nodes"]) if max_nodes is None else max_nodes
        least, most = max(1, self.smallest["nodes"]), max(limits.NODES, math.ceil(1.25 * seen["nodes"]))
        require(least <= nodes <= most, "max_nodes", nodes, f"between {least}, as in the smallest example, and {most}")
        return {axis: max(n, -(-n * nodes // seen["nodes"])) for axis, n in seen.items()} | {"nodes": nodes}

    def grown(self, form: str, dims: Dims) -> Dims | None:
        return {axis: math.ceil(n * (1 + 1 / dims["nodes"])) for axis, n in dims.items()} or None

    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        return [Record(self.draw(shapes[k % len(shapes)], rng)) for k in range(count)]

    def edge_cases(self, items: Sequence[Any], shapes: Sequence[Dims]) -> Iterator[tuple[str, Arguments]]:
        rng = np.random.default_rng(0)
        for dims in {tuple(dims[a] for a in self.codec.axes): dims for dims in [self.smallest, *shapes]}.values():
            yield f"{INVENTED} case of the sizes {[dims[axis] for axis in self.codec.axes]}", self.draw(dims, rng)

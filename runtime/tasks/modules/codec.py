"""An item is the arguments of a module's `forward`, and its answer is what that returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.arrays import named_arrays, read_named_arrays
from graphkiln.runtime.readers.text.json_lines import read_object
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.modules.leaves import Leaf
from graphkiln.runtime.tasks.modules.trees import Tree, built, ends, leaves_of
from graphkiln.runtime.tasks.tensors import Dims, Layout, Several, Tensors, TensorSpec, mask_of


@dataclass(frozen=True, slots=True)
class Arguments:
    """An accepted item: an array for each input, as the module takes it."""

    arrays: Sequence[np.ndarray]
    sizes: Dims


@dataclass(frozen=True)
class TensorCodec(Codec):
    name: ClassVar[str] = "tensors"
    Item: ClassVar[type[Any]] = Arguments
    takes: dict[str, Any]  # A tree: the arguments by name, in the order of the signature.
    positional: int  # How many arguments are passed by position.
    inputs: tuple[Leaf, ...]
    gives: dict[str, Any]
    outputs: tuple[Leaf, ...]

    @cached_property
    def program_inputs(self) -> Layout:
        return {f"input{k}": leaf.spec for k, leaf in enumerate(self.inputs)}

    @cached_property
    def axes(self) -> list[str]:
        """The names of the sizes that vary. The first is `nodes`."""
        return sorted({axis for leaf in self.inputs for axis in leaf.axes if isinstance(axis, str)})

    @cached_property
    def forms(self) -> dict[str, Layout]:
        return {"dense": {mask_of(axis): TensorSpec("float32", (axis,)) for axis in self.axes} | self.program_inputs}

    @cached_property
    def output(self) -> Several:
        return Several("float32", (), parts=tuple(leaf.spec for leaf in self.outputs))

    @cached_property
    def by_position(self) -> Tree:
        return self.takes | {"kind": "tuple"}

    def accept(self, item: Any) -> Arguments:
        if isinstance(item, Arguments):
            return item
        names, tree = self.takes["keys"], self.takes
        if not isinstance(item, Mapping):
            item, tree = item if isinstance(item, tuple | list) else [item], self.by_position
            if len(item) != len(names):
                raise InputError(f"the item has {len(item)} of the module's {len(names)} arguments: {', '.join(names)}")
        found = list(ends(tree, item))
        accepted = self.of_arrays([value for end, value, _ in found if "leaf" in end])
        for end, value, name in found:
            if "leaf" not in end and not np.array_equal(value, wanted := built(end, (), accepted.sizes)):
                cause = "the size of the tensors" if "size" in end else "as in every example that it was exported with"
                raise InputError(f"{name} is {value!r:.60}, and must be {wanted!r}, {cause}")
        return accepted

    def of_arrays(self, values: Sequence[Any]) -> Arguments:
        sizes: Dims = {}
        arrays = [leaf.accept(value, sizes) for leaf, value in zip(self.inputs, values, strict=True)]
        for leaf, x in zip(self.inputs, arrays, strict=True):
            if leaf.bounds:
                leaf.require_in_range(x, sizes)
        return Arguments(arrays, sizes)

    def sizes(self, item: Arguments) -> Dims:
        return item.sizes

    def size_name(self, axis: str) -> str:
        leaf = next(leaf for leaf in self.inputs if axis in leaf.axes)
        return f"entries along dimension {leaf.axes.index(axis)} of {leaf.name}"

    def encode(self, item: Arguments) -> Tensors:
        each = zip(self.program_inputs, self.inputs, item.arrays, strict=True)
        masks = {mask_of(axis): _ones(size) for axis, size in item.sizes.items()}
        return masks | {name: leaf.as_rows(x, item.sizes) for name, leaf, x in each}

    def finish(self, item: Any, dims: Dims, padded: np.ndarray, encoded: Tensors | None = None) -> np.ndarray:
        """A backend has taken out the padding, since it lies between the outputs."""
        return padded.astype(np.float64)

    def columns(self, item: Arguments) -> np.ndarray:
        starts, parts = np.cumsum([0, *(kind.width for kind in self.output.types)]), self.output.parts
        own = (np.arange(*run) for run in pairwise(starts))
        return np.concatenate(
            [np.broadcast_to(x, part.shape(item.sizes)) for x, part in zip(own, parts, strict=True)], axis=None
        )

    def arrays_of(self, sizes: Dims, outputs: np.ndarray) -> list[np.ndarray]:
        """Each output as the module gives it."""
        each = zip(self.outputs, self.output.split(outputs, sizes), strict=True)
        return [leaf.from_rows(rows, sizes).astype(leaf.dtype, order="C") for leaf, rows in each]

    def returned(self, item: Arguments, outputs: np.ndarray) -> Any:
        return built(self.gives, self.arrays_of(item.sizes, outputs), item.sizes)

    def flattened(self, item: Arguments, returned: Any) -> np.ndarray:
        """The inverse of `returned`."""
        arrays = map(np.asarray, leaves_of(self.gives, returned))
        each = zip(self.outputs, arrays, strict=True)
        return np.concatenate(
            [x.as_rows(own.reshape(x.shape(item.sizes)), item.sizes) for x, own in each], axis=None, dtype=float
        )

    def named_outputs(self, item: Arguments, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip((leaf.name for leaf in self.outputs), self.arrays_of(item.sizes, outputs), strict=True))

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        """Only the outputs' names. Splitting the values needs the item: see `named_outputs`."""
        return {leaf.name: [] for leaf in self.outputs}

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        return {}

    def trivial_outputs(self, items: Sequence[Any], targets: Sequence[Any]) -> list[np.ndarray]:
        return []

    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        return read_named_arrays(path, options, {leaf.name: len(leaf.dims) for leaf in self.inputs}, self.of_arrays)

    def dump_item(self, item: Arguments) -> dict[str, Any]:
        """A float32 is written with no more digits than it needs."""
        arrays = (x.astype(str).astype(float) if x.dtype.kind == "f" else x for x in item.arrays)
        each = zip(self.inputs, arrays, strict=True)
        return {leaf.name: x.tolist() if x.size else {"shape": x.shape} for leaf, x in each}

    def load_item(self, value: dict[str, Any]) -> Arguments:
        return self.of_arrays(named_arrays(value, [leaf.name for leaf in self.inputs]))

    def parse_item(self, text: str) -> Arguments:
        return self.load_item(read_object(text))


@lru_cache(1024)
def _ones(count: int) -> np.ndarray:
    return np.broadcast_to(1.0, count)

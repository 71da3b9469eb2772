"""What a backend needs of a task: how an item becomes tensors, and the network's output becomes the item's."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.tasks.host_path import HostPath
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec, corner


class Encoder(ABC):
    Item: ClassVar[type[Any]]  # The input type: a dataclass that checks its own fields.

    @property
    @abstractmethod
    def forms(self) -> dict[str, Layout]:
        """The network's inputs in each form. The first form holds any item; the others are cheaper."""

    def accept(self, item: Any) -> Any:
        """The item as this task's own input type, or an InputError."""
        if not isinstance(item, self.Item):
            raise InputError(f"got a {type(item).__name__}; give a {self.Item.__name__}")
        return item

    def sizes(self, item: Any) -> Dims:
        """The item's sizes that are known before it is encoded, so that an item too large is refused at once."""
        return {}

    def size_name(self, axis: str) -> str:
        """What a size counts, for a message."""
        return axis

    @abstractmethod
    def encode(self, item: Any) -> Tensors:
        """An accepted item in the first form, unpadded, with floats in float64."""

    def convert(self, tensors: Tensors, form: str) -> Tensors:
        """The result of `encode` in any of `forms`."""
        return tensors

    @property
    def program_inputs(self) -> Layout:
        """What a program may read. Whatever of the first form is missing here is a mask, and all ones."""
        return next(iter(self.forms.values()))

    def for_a_program(self, tensors: Tensors, wanted: Collection[str]) -> Tensors:
        """The result of `encode` as those inputs, or as the `wanted` ones at least."""
        return tensors

    def host_path(self, largest: Dims) -> HostPath | None:
        """`accept`, `encode` and `finish` in compiled code, for items up to that size."""
        return None

    @property
    @abstractmethod
    def output(self) -> TensorSpec:
        """The network's output for one item."""

    @property
    def scale(self) -> np.ndarray | float:
        """The host answers `output * scale + offset(item)`, in float64."""
        return 1.0

    def offset(self, item: Any) -> np.ndarray | float:
        return 0.0

    def finish(self, item: Any, dims: Dims, padded: np.ndarray, encoded: Tensors | None = None) -> np.ndarray:
        """An item's outputs from its row of the network's. The result of `encode` may save work."""
        output = padded[corner(self.output.shape(dims))]
        return output.astype(np.float64) * self.scale + self.offset(item)

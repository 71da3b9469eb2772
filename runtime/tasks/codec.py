"""The serving half of a task: how items become tensors, and outputs become answers."""

import dataclasses
import json
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.schema import parse
from graphkiln.runtime.tasks.host_path import HostPath
from graphkiln.runtime.tasks.registry import registered
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec, corner
from graphkiln.runtime.text.json_lines import read_item
from graphkiln.runtime.text.records import ReadOptions, Record, allow_flags


@dataclass(frozen=True)
class Codec(ABC):
    """A frozen dataclass, stored as JSON in the bundle. Training uses the same one."""

    name: ClassVar[str]
    Item: ClassVar[type[Any]]  # The input type: a dataclass that checks its own fields.
    suffix: ClassVar[str] = ""  # Of a file format of the task's own, which `write` writes.

    # Items to tensors.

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
        """Those of its dimensions that are known before it is encoded, so that one too large is refused at once."""
        return {}

    @abstractmethod
    def encode(self, item: Any) -> Tensors:
        """An accepted item in the first form, unpadded, with floats in float64."""

    def convert(self, tensors: Tensors, form: str) -> Tensors:
        """The result of `encode` in any of `forms`."""
        return tensors

    def column_name(self, tensor: str, column: int) -> str:
        """A column of one of the first form's tensors, in the user's words."""
        return f"column {column} of {tensor}"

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

    # Outputs to answers.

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

    def finish(self, item: Any, dims: Dims, padded: np.ndarray) -> np.ndarray:
        """An item's outputs from its row of the network's."""
        output = padded[corner(self.output.shape(dims))]
        return output.astype(np.float64) * self.scale + self.offset(item)

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One item's decisions, and how far each is from a tie. Both are empty if there are none."""
        return np.zeros(0), np.zeros(0)

    @abstractmethod
    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        """The task's own measures on labelled items; lower is better."""

    @abstractmethod
    def trivial_outputs(self, items: Sequence[Any], targets: Sequence[Any]) -> list[np.ndarray]:
        """The answers that take no learning, such as the commonest class."""

    def results(self, outputs: np.ndarray) -> np.ndarray:
        """The numbers that a user gets, from the outputs of one item or of several. Parity is checked before this."""
        return outputs

    def remarks(self, record: Record) -> dict[str, Any]:
        """Columns after an item's answer, on how it was read. Every record gets the same ones."""
        return {}

    @abstractmethod
    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        """One item's row in CSV or JSON Lines."""

    def names_in_answer(self, outputs: np.ndarray) -> str:
        """The answer less its real numbers: its classes, and the names of its fields."""
        return re.sub(r"[,\[\] ]+", " ", json.dumps(_without_reals(self.answer(outputs)), ensure_ascii=False))

    def answer_array(self, outputs: np.ndarray) -> np.ndarray:
        """One item's row in a .npy file."""
        return self.results(outputs)

    def presenting(self, flags: Mapping[str, Any]) -> "Codec":
        """The codec whose answers are as `predict`'s flags ask."""
        allow_flags(flags, f"a {self.name} model")
        return self

    # Files.

    def write(self, stream: IO[bytes], record: Record, outputs: np.ndarray) -> None:
        """One item's answer, as a file that ends in `suffix`."""
        raise NotImplementedError

    @abstractmethod
    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        """The items in a user's file, in order."""

    @property
    def has_data_warnings(self) -> bool:
        return type(self).data_warnings is not Codec.data_warnings

    def data_warnings(self, items: Sequence[Any]) -> list[str]:
        """Warnings about items that are valid, but unlike those that the model was trained on."""
        return []

    @abstractmethod
    def dump_item(self, item: Any) -> Any:
        """The item as JSON values, exactly."""

    def load_item(self, value: dict[str, Any]) -> Any:
        """The inverse of `dump_item`."""
        return self.Item(**value)

    def parse_item(self, text: str) -> Any:
        """One item as a client sends it: a line of JSON Lines."""
        return read_item(text, self.Item)


def _without_reals(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_reals(entry) for key, entry in value.items()}
    return [] if isinstance(value, float) else list(map(_without_reals, value)) if isinstance(value, list) else value


def dump_codec(codec: Codec) -> dict[str, Any]:
    return {"name": codec.name, **dataclasses.asdict(codec)}


def load_codec(value: dict[str, Any]) -> Codec:
    settings = dict(value)
    kind = pkgutil.resolve_name(registered(settings.pop("name", None)).codec)
    return parse(kind, settings, "codec")

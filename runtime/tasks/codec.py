"""The serving half of a task: its encoder, its answers and its files."""

import dataclasses
import json
import pkgutil
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.readers.text.json_lines import read_item
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import parse
from graphkiln.runtime.tasks.encoder import Encoder
from graphkiln.runtime.tasks.registry import registered


@dataclass(frozen=True)
class Codec(Encoder):
    """Turns a task's items into tensors, and its outputs into answers.

    A codec is stored as JSON in the bundle. Training uses the same one, so the two cannot drift apart.
    """

    name: ClassVar[str]

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One item's decisions, and how far each is from a tie. Both are empty if there are none."""
        return np.zeros(0), np.zeros(0)

    def columns(self, item: Any) -> np.ndarray | None:
        """The column of each of an item's outputs, if that is not their last axis. Each column has its own spread."""
        return None

    @abstractmethod
    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        """The task's own measures on labelled items; lower is better."""

    @abstractmethod
    def trivial_outputs(self, items: Sequence[Any], targets: Sequence[Any]) -> list[np.ndarray]:
        """The answers that take no learning, such as the commonest class."""

    def results(self, outputs: np.ndarray) -> np.ndarray:
        """The numbers that a user gets, from the outputs of one item or of several. Parity is checked before this."""
        return outputs

    @abstractmethod
    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        """One item's row in CSV or JSON Lines."""

    @abstractmethod
    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        """The items in a user's file, in order."""

    @abstractmethod
    def dump_item(self, item: Any) -> Any:
        """The item as JSON values, exactly."""

    def load_item(self, value: dict[str, Any]) -> Any:
        """The inverse of `dump_item`."""
        return self.Item(**value)

    def parse_item(self, text: str) -> Any:
        """One item as a client sends it: a line of JSON Lines."""
        return read_item(text, self.Item)


def names_in_answer(codec: Codec, outputs: np.ndarray) -> str:
    """The answer less its real numbers: its classes, and the names of its fields."""
    return re.sub(r"[,\[\] ]+", " ", json.dumps(_without_reals(codec.answer(outputs)), ensure_ascii=False))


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

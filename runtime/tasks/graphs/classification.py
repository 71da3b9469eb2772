"""Graph classification: one logit for each class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.cells import canonical, is_missing, require_decoded
from graphkiln.runtime.readers.text.records import Record, field_name
from graphkiln.runtime.tasks.graphs.codec import GraphCodec


def class_of(record: Record, column: str, known: Sequence[int | str] = ()) -> int | str | None:
    """The class in `column`, or else the file's own label. "1", 1 and 1.0 are one class.

    A name among `known` is a class, even if it could mark a missing one.
    """
    key = field_name(record.fields, column)
    value = record.fields[key] if key else record.target if column == "target" else None
    text = str(value).strip()
    if value is not None and text in known:
        return text
    if is_missing(value):
        return None
    require_decoded("the class", text)
    if re.fullmatch(r"[+-]?\d{1,15}(\.0*|,0{0,2})?", text):
        return int(re.split("[.,]", text)[0])
    if isinstance(value, list | float) or re.fullmatch(r"[+-]?(\d*[.,]\d+|\d+(?=[eE]))([eE][+-]?\d+)?", text):
        raise InputError(f"the class {text[:40]} is not a whole number or name; for real values use graph-regression")
    return next((name for name in known if canonical(str(name)) == canonical(text)), canonical(text))


@dataclass(frozen=True)
class ClassificationCodec(GraphCodec):
    name: ClassVar[str] = "graph-classification"
    classes: tuple[int | str, ...]
    column: str = "target"

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(f"class {name}" for name in self.classes)

    def label(self, record: Record) -> int | str | None:
        return class_of(record, self.column, self.classes)

    def class_index(self, target: int | str) -> int:
        names = [str(name) for name in self.classes]
        if str(target) not in names:
            raise InputError(f"the class {target} is none of the model's ({', '.join(names)}); rename it in the file")
        return names.index(str(target))

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.argmax(axis=0, keepdims=True), np.diff(np.sort(outputs)[-2:])

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        truth = [self.class_index(target) for target in targets]
        return {"error_rate": float(np.mean(np.argmax(outputs, axis=1) != truth))}

    def trivial_outputs(self, items: Sequence[Any], targets: Sequence[Any]) -> list[np.ndarray]:
        return [np.bincount([self.class_index(target) for target in targets], minlength=len(self.classes))] * len(items)

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        return {
            "class": self.classes[int(outputs.argmax())],
            "probability": float(1 / np.exp(outputs - outputs.max()).sum()),
            "logit": dict(zip(map(str, self.classes), outputs.tolist(), strict=True)),
        }

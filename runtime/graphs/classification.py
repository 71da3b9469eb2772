"""Graph classification: one logit for each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.graphs.codec import GraphCodec
from graphkiln.runtime.tensors import TensorSpec


@dataclass(frozen=True)
class ClassificationCodec(GraphCodec):
    name: ClassVar[str] = "graph-classification"
    classes: tuple[int | str, ...]

    @cached_property
    def output(self) -> TensorSpec:
        return TensorSpec("float32", (len(self.classes),))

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

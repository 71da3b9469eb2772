"""A whole task in one folder: a number for a list of numbers."""

import json
from dataclasses import dataclass

import numpy as np
import torch

from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import TensorSpec
from graphkiln.train.networks.base import Network
from graphkiln.train.task import Task


@dataclass(frozen=True)
class Series:
    values: list


@dataclass(frozen=True)
class SeriesCodec(Codec):
    name, Item = "series", Series
    forms = {"plain": {"values": TensorSpec("float32", ("length",))}}  # noqa: RUF012
    output = TensorSpec("float32", (1,))

    def encode(self, item):
        return {"values": np.array(item.values, float)}

    def errors(self, outputs, targets):
        return {"mae": float(np.abs(np.ravel(outputs) - targets).mean())}

    def trivial_outputs(self, items, targets):
        return [np.zeros(1)] * len(items)

    def answer(self, outputs):
        return {"energy": outputs.item()}

    def read(self, path, options):
        return (Record(Series(json.loads(line)), id=k) for k, line in enumerate(path.read_text().splitlines()))

    def dump_item(self, item):
        return {"values": item.values}


class Energy(Network):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.5))

    def trace(self, inputs):
        squares = self.gain * inputs["values"].square()
        return squares.sum(1, keepdim=True), [squares]

    def bulk_layers(self):
        return []


@dataclass(frozen=True)
class SeriesTask(Task):
    name, codec = "series", SeriesCodec()
    prepare = loss = evaluate = None  # It is not trained here.

    def network(self):
        return Energy()

    def examples(self, path, options, count):
        return list(self.codec.read(path, options))

    def cost(self, form, dims):
        return float(dims["length"])

    def invent(self, shapes, count, rng):
        return [Record(Series(rng.normal(size=shapes[k % len(shapes)]["length"]).tolist())) for k in range(count)]

    def edge_cases(self, items, shapes):
        yield "one value", Series([1.0])

"""A loaded bundle: items in, answers out."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self

import numpy as np

from graphkiln.runtime.backends import open_backend
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.errors import CheckFailed, GraphkilnError, InputError
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.text.records import Record

# Items are encoded and grouped this many at a time, which bounds the memory of a long stream.
_WINDOW = 512


class Model:
    """Made by `load`. It batches the items as its backend needs, and answers in input order."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._codec = backend.bundle.codec

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._backend.name

    @property
    def precision(self) -> str:
        """The precision in use: fp32, fp16, bf16 or int8."""
        return self._backend.precision

    def predict(self, items: Iterable[Any]) -> Any:
        """The outputs in float64, as an array (items, outputs): logits, targets, or for a decoder LLRs.

        Factor graphs differ in size, so they get a list with an array (variables, classes) for each.
        """
        if type(items) is list and (answers := self._backend.answer_compiled(items)) is not None:
            return answers
        if not isinstance(items, Iterable) or hasattr(items, "is_multigraph") or hasattr(items, "edge_index"):
            raise InputError(f"predict takes a list of items, not one {type(items).__name__}; pass [item]")
        records = (Record(item, place=f"item {index}") for index, item in enumerate(items))
        outputs = [output for _, output in stream(self, records)]
        if self._codec.output.varies:
            return outputs
        return np.array(outputs) if outputs else np.empty((0, *self._codec.output.shape({})))

    def is_codeword(self, outputs: Any) -> np.ndarray:
        """For each row of a decoder's `predict`, whether all checks hold on its bits. If not, decoding has failed."""
        codec, outputs = self._backend.codec, np.asarray(outputs)
        if not isinstance(codec, DecoderCodec):
            raise InputError(f"only a decoder's outputs can be codewords, and this is a {codec.name} model")
        if outputs.shape[-1:] != (codec.code.bits,):
            raise InputError(f"the outputs have shape {outputs.shape}, but the code has {codec.code.bits} bits")
        return codec.is_codeword(outputs)

    def warmup(self) -> None:
        """Pay all first-call costs now: open and run every shape that items can be routed to."""
        self._backend.warmup()

    def close(self) -> None:
        """Free the backend's memory. The model cannot be used afterwards."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    path: str | os.PathLike[str],
    backend: str = "auto",
    *,
    threads: int | None = None,
    precision: str | None = None,
    engine_dir: str | os.PathLike[str] | None = None,
) -> Model:
    """Open a bundle.

    "auto" takes the fastest backend that works here and has its engines; a named one never falls back to
    another. `threads` limits a backend on the CPU. `engine_dir` is where `build` was told to put the engines.
    """
    return Model(open_backend(open_bundle(path), backend, precision, threads, engine_dir))


def stream(model: Model, records: Iterable[Record]) -> Iterator[tuple[Record, np.ndarray]]:
    """Each record with its outputs, in order. The first one that has none raises."""
    for record, found in attempts(model, records):
        if isinstance(found, GraphkilnError):
            raise type(found)(record.explain(found))
        yield record, found


def attempts(model: Model, records: Iterable[Record]) -> Iterator[tuple[Record, np.ndarray | GraphkilnError]]:
    """Each record with its outputs, or with the reason why it has none. Outputs that are not finite are none."""
    model._backend.require_open()
    records = iter(records)
    while window := list(islice(records, _WINDOW)):
        for record, found in zip(window, model._backend.answer([record.item for record in window]), strict=True):
            if isinstance(found, InputError) or np.isfinite(found).all():
                yield record, found
            else:
                cause = "the item is far outside what it was trained on, or needs a higher precision"
                yield record, CheckFailed(f"the network gave NaN or infinity in {model.precision}; {cause}")

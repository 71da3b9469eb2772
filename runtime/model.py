"""A loaded bundle: items in, answers out."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.errors import CheckFailed, GraphkilnError, GraphkilnWarning, InputError
from graphkiln.runtime.parity.serving import open_backend, open_to_serve
from graphkiln.runtime.readers.text.records import Record, attempt
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.tasks.graphs.convert import is_dataset
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.runtime.tasks.watch import SAMPLE, Watch

# Items are encoded and grouped this many at a time, which bounds the memory of a long stream.
_WINDOW = 512


class Model:
    """Made by `load`. It batches the items as its backend needs, and answers in input order.

    It pickles as its bundle's path and `load`'s options. The copy opens the bundle when it is first used.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._path, self._digest = backend.bundle.path, backend.bundle.digest
        self._options: dict[str, Any] = {"backend": backend.name, "precision": backend.precision}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_backend", "_watch")}

    @cached_property
    def _watch(self) -> Watch:
        return Watch(self._backend.codec)

    @cached_property
    def _backend(self) -> Backend:
        """Open an unpickled model's bundle, on first use.

        An error during unpickling itself would kill a pool's worker, and leave its caller waiting.
        """
        backend = load(self._path, **self._options)._backend
        if backend.bundle.digest != self._digest:
            backend.close()
            raise InputError(f"{self._path} is not the bundle that this model was loaded from; load it again")
        return backend

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._backend.name

    @property
    def precision(self) -> str:
        """The precision in use: fp32, fp16, bf16 or int8."""
        return self._backend.precision

    @property
    def classes(self) -> tuple[int | str, ...]:
        """The class of each output, in order; empty unless the model is a classifier."""
        return tuple(getattr(self._backend.codec, "classes", ()))

    @property
    def targets(self) -> tuple[str, ...]:
        """The name of each output, in order; empty unless the model is a regression or from a molecule recipe."""
        return tuple(getattr(self._backend.codec, "result_names", ()))

    def predict(self, items: Iterable[Any]) -> Any:
        """The outputs in float64, as an array (items, outputs): logits, targets, or for a decoder LLRs.

        `molecule-classification` gives probabilities. An ensemble gives its means, and then its spreads.

        Factor graphs differ in size, so they get a list with an array (variables, classes) for each. So do
        graphs, if the model answers for each node or pair: (n, outputs) or (n, n, outputs).

        A bundle that was exported from tensors takes items like its examples. It gives a list, with what the module
        returns for each, as NumPy arrays.

        It warns once if its first 512 items are unlike those of training, as with another numbering of labels.
        """
        if isinstance(codec := self._backend.codec, TensorCodec):
            return self._returned(codec, items)
        if self._watch.open:
            items = self._watched(items)
        if type(items) is list and (answers := self._backend.answer_compiled(items)) is not None:
            return self._backend.codec.results(answers)
        records = (Record(item, place=f"item {index}") for index, item in enumerate(_each_of(items)))
        outputs, output = [found for _, found in stream(self, records)], self._backend.codec.output
        if output.varies:
            return outputs
        return self._backend.codec.results(np.array(outputs) if outputs else np.empty((0, *output.shape({}))))

    def _returned(self, codec: TensorCodec, items: Iterable[Any]) -> list[Any]:
        if hasattr(items, "shape"):
            raise InputError("predict takes a list of items, not one tensor; pass [item]")
        if type(items) is list and len(items) == 1:  # A fast path. A bad item takes the slow one, for its message.
            with suppress(InputError):
                [outputs] = self._backend.run_encoded([self._backend.encode(item := codec.accept(items[0]))[0]])
                if np.isfinite(outputs).all():
                    return [codec.returned(item, outputs)]
        each = enumerate(_each_of(items))
        records = (Record(attempt(codec.accept, item), place=f"item {index}") for index, item in each)
        return [codec.returned(record.item, outputs) for record, outputs in stream(self, records)]

    def _watched(self, items: Iterable[Any]) -> Iterable[Any]:
        first = list(islice(rest := _each_of(items), SAMPLE))
        for warning in self._watch.warnings(first):
            warnings.warn(warning, GraphkilnWarning, stacklevel=3)
        return items if type(items) is list else chain(first, rest)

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
    """Open a bundle, or a file that `pack` wrote.

    "auto" takes the fastest backend that works here and has its engines; a named one never falls back to
    another. `threads` limits a backend on the CPU. `engine_dir` is where `build` was told to put the engines.
    A backend never runs what `export` refused it, or what has failed `verify` on this kind of device. If it has not
    passed on this kind yet, it first answers a few golden cases.
    """
    model = Model(open_backend(open_to_serve(path), backend, precision, threads, engine_dir))
    folder = None if engine_dir is None else Path(engine_dir).resolve()
    model._options = {"backend": backend, "threads": threads, "precision": precision, "engine_dir": folder}
    return model


def _each_of(items: Any) -> Iterator[Any]:
    """Iterate over the items. A string, a table or a single graph is iterable too, but is refused."""
    kind = type(items)
    if hasattr(kind, "to_data_list"):  # A PyG Batch.
        return iter(items.to_data_list())
    if isinstance(items, Mapping) or hasattr(kind, "columns"):
        part = "its values()" if isinstance(items, Mapping) else "the column that holds them"
        raise InputError(f"predict takes a list of items, not a {kind.__name__}; pass {part}")
    graph = not is_dataset(items) and any(hasattr(kind, name) for name in ("is_multigraph", "is_directed"))
    if not graph and not isinstance(items, str | bytes):
        with suppress(TypeError):
            return iter(items)
    raise InputError(f"predict takes a list of items, not one {kind.__name__}; pass [item]")


def stream(model: Model, records: Iterable[Record]) -> Iterator[tuple[Record, np.ndarray]]:
    """Yield each record with its outputs, in order. Raise at the first record that cannot be answered."""
    for record, found in attempts(model, records):
        if isinstance(found, GraphkilnError):
            raise type(found)(record.explain(found))
        yield record, found


def attempts(model: Model, records: Iterable[Record]) -> Iterator[tuple[Record, np.ndarray | GraphkilnError]]:
    """Yield each record with its outputs, or else with its error. NaN or infinity counts as an error."""
    model._backend.require_open()
    records = iter(records)
    while window := list(islice(records, _WINDOW)):
        for record, found in zip(window, model._backend.answer([record.item for record in window]), strict=True):
            if isinstance(found, InputError) or np.isfinite(found).all():
                yield record, found
            else:
                cause = "the item is far outside what it was trained on, or needs a higher precision"
                if model._backend.bundle.manifest.smallest or model._backend.bundle.manifest.submodules:
                    cause += ", or makes the module compute an index that is out of range or a whole number over 2^23"
                yield record, CheckFailed(f"the network gave NaN or infinity in {model.precision}; {cause}")

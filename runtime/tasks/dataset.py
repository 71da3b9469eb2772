"""The readers, for Python: a file's items as a list that remembers their labels, and how they were read."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.errors import located
from graphkiln.runtime.readers.graphs import graphs
from graphkiln.runtime.readers.graphs.row_choice import conditions
from graphkiln.runtime.readers.text.records import ReadOptions, Record, field_name, find_field
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.factors import codec as factors
from graphkiln.runtime.tasks.graphs.classification import class_of
from graphkiln.runtime.tasks.graphs.codec import Source
from graphkiln.runtime.tasks.graphs.qualifiers import require_exact
from graphkiln.runtime.tasks.graphs.regression import named_values, real_targets


class Dataset(Sequence[Any]):
    """A file's items, in order. Indexing by a slice or by a list of positions gives another `Dataset`."""

    def __init__(self, records: Iterable[Record], source: Source | None = None) -> None:
        self.records, self.source = list(records), source or Source()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or np.ndim(index):
            return Dataset((self.records[k] for k in np.arange(len(self))[index]), self.source)
        return self.records[index].item

    @property
    def ids(self) -> list[str | int]:
        """The file's own id of each item, or its position."""
        return [record.id for record in self.records]

    def labels(self, column: str = "target") -> list[Any]:
        """Each item's class, or None; or its list of labels, if the file has one for each node, pair or variable."""

        def label(record: Record) -> Any:
            value = record.fields.get(field_name(record.fields, column) or "")
            return value if isinstance(value, list) else class_of(record, column)

        return self._read([column], label, lambda record: [*record.fields, *named_values(record)])

    def values(self, *columns: str | Sequence[str]) -> np.ndarray:
        """Real-valued columns, named one by one or in a list, as an array (items, columns). A missing value is NaN.

        Values that another column marks as bounds, or as in several units, are refused.
        """
        names = [name for each in columns or ["target"] for name in np.ravel(each).tolist()]
        require(names and all(isinstance(name, str) for name in names), "columns", names, "one or more names")
        rows = self._read(names, lambda r: real_targets(r, names) or [np.nan] * len(names), named_values)
        require_exact(self.records, names, self.source.where, python=True)
        return np.reshape(rows, (len(rows), len(names)))

    def _read(
        self, columns: Sequence[str], read: Callable[[Record], Any], keys: Callable[[Record], Iterable[str]]
    ) -> list[Any]:
        known, found = {key: None for record in self.records for key in keys(record)}, []
        for column in columns if self.records else ():
            find_field(known, column)
        for record in self.records:
            with located(record.place):
                found.append(read(record))
        return found


def read_graphs(
    path: str | os.PathLike[str],
    *,
    hydrogens: bool = False,
    coordinates: bool = False,
    smiles_column: str = "",
    ignore: Sequence[str] = (),
    where: Mapping[str, Any] | None = None,
) -> Dataset:
    """The graphs or molecules in any file that `graphkiln train` takes. The arguments are its `data` settings."""
    style = graphs.new_style(Path(path), hydrogens, coordinates)
    source = Source(style, smiles_column, where=conditions(where or {}))
    parts = (ignore,) if isinstance(ignore, str) else ignore
    options = ReadOptions({"ignore": parts, "smiles_column": smiles_column, "where": source.where})
    return Dataset(graphs.read_graphs(Path(path), options, style), source)


def read_factor_graphs(path: str | os.PathLike[str]) -> Dataset:
    """The factor graphs in a file of JSON Lines."""
    return Dataset(factors.read_factor_graphs(Path(path), ReadOptions()))

"""A molecule's properties, from one network or an ensemble: the outputs are all targets of each member in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.graphs.molecules import MoleculeRecord
from graphkiln.runtime.readers.text.records import Record, attempt, field_name, repeated
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.graphs.classification import class_of
from graphkiln.runtime.tasks.graphs.regression import RegressionCodec

_REMARKS = "unseen_elements", "left_out"
_RESULTS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "active", "positive", "pos"], 1.0),
    **dict.fromkeys(["0", "false", "f", "no", "n", "inactive", "negative", "neg"], 0.0),
}


@dataclass(frozen=True)
class PropertyCodec(RegressionCodec):
    name: ClassVar[str] = "molecule-regression"
    members: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.members >= 1, "members", self.members, "at least 1")
        if name := repeated([*self.result_names, *_REMARKS]):
            raise InputError(f"the answers would have two columns called {name!r}; rename that target")

    @cached_property
    def scale(self) -> np.ndarray:
        return np.tile(super().scale, self.members)

    @cached_property
    def offsets(self) -> tuple[np.ndarray, np.ndarray]:
        mean, per_label = super().offsets
        return np.tile(mean, self.members), np.tile(per_label, (self.members, 1))

    @property
    def output_names(self) -> tuple[str, ...]:
        names = super().output_names
        return names if self.members == 1 else tuple(f"{n}, member {k + 1}" for k in range(self.members) for n in names)

    @property
    def result_names(self) -> tuple[str, ...]:
        names = super().result_names
        return names + tuple(f"{name}_spread" for name in names if self.members > 1)

    def results(self, outputs: np.ndarray) -> np.ndarray:
        """The members' mean for each target; then, if there are several, their standard deviation for each."""
        if self.members == 1:
            return outputs
        each = outputs.reshape(*outputs.shape[:-1], self.members, len(self.targets))
        return np.concatenate([each.mean(axis=-2), each.std(axis=-2, ddof=1)], axis=-1)

    def remarks(self, record: Record) -> dict[str, Any]:
        """Columns after a molecule's answer, on how it was read."""
        style, given = self.source.molecules, record.molecule if isinstance(record, MoleculeRecord) else record.item
        graph = record.item if record.item is None else attempt(self.accept, record.item)
        if style is None or not isinstance(graph, Graph):
            return dict.fromkeys(_REMARKS, "")
        unseen = sorted(set(graph.node_labels.tolist()).difference(self.encoding.node_labels))
        left_out = "" if isinstance(given, Graph) else style.left_out(given)
        return dict(zip(_REMARKS, (" ".join(map(str, unseen)), left_out), strict=True))


@dataclass(frozen=True)
class AssayCodec(PropertyCodec):
    """Each output is the logit of one assay's being positive, and each result its probability."""

    name: ClassVar[str] = "molecule-classification"

    def label(self, record: Record) -> list[float] | None:
        return assay_results(record, [target.name for target in self.targets])

    def results(self, outputs: np.ndarray) -> np.ndarray:
        return super().results(np.exp(-np.logaddexp(0, -outputs)))

    def decide(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs > 0, np.abs(outputs)

    def trivial_outputs(self, items: Sequence[Graph], targets: Sequence[Any]) -> list[np.ndarray]:
        """Each assay's odds. Where positives are rare, even odds are so bad that anything would seem trained."""
        negatives, positives = (np.equal(targets, result).sum(axis=0) + 0.5 for result in (0, 1))
        return [np.tile(np.log(positives / negatives), self.members)] * len(items)

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        """The cross-entropy over all known results. A few items hold too few positives to rank each assay by itself."""
        truth = np.array(targets, np.float64)[:, None]
        logits = np.reshape(outputs, (len(truth), self.members, -1))
        likelihoods = -np.logaddexp(0, np.where(truth > 0, -logits, logits))
        of_the_mean = np.logaddexp.reduce(likelihoods, axis=1) - np.log(self.members)
        return {"log_loss": -float(of_the_mean[~np.isnan(truth[:, 0])].mean())}


def assay_results(record: Record, names: Sequence[str]) -> list[float] | None:
    """1 or 0 for each, or NaN where it is blank; None if all are."""
    row = []
    for name in names:
        try:
            result = class_of(record, name)
            row.append(np.nan if result is None else _RESULTS[str(result).lower()])
        except (InputError, KeyError):
            cell = str(record.fields.get(field_name(record.fields, name) or "", record.target))
            raise InputError(
                f"{name} is {cell[:40]!r}; write 1, 0 or nothing. For more than two classes use the recipe "
                "graph-classification, and for measured values molecule-regression"
            ) from None
    return None if np.isnan(row).all() else row

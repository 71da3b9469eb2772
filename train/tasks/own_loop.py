"""For people who train PPGN in a loop of their own."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.tasks.graphs.convert import as_graph
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.data.batches import to_torch
from graphkiln.train.networks.changes import changes
from graphkiln.train.networks.ppgn.network import PPGN
from graphkiln.train.tasks.graphs.classification import ClassificationTask
from graphkiln.train.tasks.graphs.regression import RegressionTask
from graphkiln.train.tasks.graphs.task import GraphTask


def collate(graphs: Sequence[Any], encoding: GraphEncoding) -> dict[str, Tensor]:
    """Graphs as one padded batch for `PPGN`, by the encoder that will serve them."""
    encoded = []
    for index, graph in enumerate(graphs):
        with located(f"graph {index}"):
            encoded.append(encoding.encode(as_graph(graph, encoding)))
    return to_torch(encoding.layout, encoded)


def save_checkpoint(
    network: PPGN,
    out: str | os.PathLike[str],
    *,
    encoding: GraphEncoding,
    classes: Sequence[int | str] | None = None,
    targets: Sequence[Target] | None = None,
    force: bool = False,
) -> None:
    """Write a checkpoint that `export` takes. Either `classes` or `targets` names the outputs, in order."""
    remedy = "pass the network itself to graphkiln.export.export, which takes any module as it is"
    if not isinstance(network, PPGN):
        raise InputError(f"a checkpoint holds a PPGN, and this is a {type(network).__name__}; {remedy}")
    task: GraphTask
    if targets is not None and classes is None:
        task = RegressionTask(network.config, encoding, tuple(targets))
    elif classes is not None and targets is None:
        names = tuple(str(name) if isinstance(name, str) else int(name) for name in classes)
        if len(set(map(str, names))) != len(names) or len(names) < 2:
            raise InputError(f"classes is {list(names)}, but must be two or more different names")
        task = ClassificationTask(network.config, encoding, names)
    else:
        raise InputError("give either classes, for a classifier, or targets, for a regression")
    rebuilt = task.network()
    if lost := next(changes(network, rebuilt), None):
        raise InputError(f"a checkpoint holds only a config and weights, so it would lose {lost}; {remedy}")
    try:
        rebuilt.load_state_dict(network.state_dict())
    except RuntimeError:
        raise InputError(
            f"the network does not take this encoding's {encoding.channels} channels to "
            f"{task.codec.output.axes[0]} outputs; "
            "build it as PPGN(config, encoding.channels, outputs)"
        ) from None
    write_checkpoint(Checkpoint(task, rebuilt), Path(out), force=force)

"""For people who train in a loop of their own."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from graphkiln.runtime.chemistry.probes import Readings
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.tasks.factors.codec import FactorCodec
from graphkiln.runtime.tasks.graphs.codec import Source
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.convert import as_graph
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.data.batches import to_torch
from graphkiln.train.data.splits import Splits
from graphkiln.train.networks.changes import alike_in_shape, changes
from graphkiln.train.networks.ppgn.network import PPGN, dense_inputs
from graphkiln.train.task import Task, task_class
from graphkiln.train.tasks.factors.encoding import FactorEncoding
from graphkiln.train.tasks.graphs.task import GraphTask

_ORIGIN = "_graphkiln_origin"


class _Origin(NamedTuple):
    task: Task
    splits: Splits | None
    readings: Readings | None


def collate(graphs: Any, encoding: GraphEncoding | FactorEncoding, *, dense: bool = False) -> Any:
    """Turn a list of graphs, or a PyG `Batch`, into one padded batch. The bundle will encode graphs the same way.

    The result is a dictionary of tensors, which `PPGN` takes. For factor graphs it holds the tables of
    `FactorEncoding`. With `dense`, the result is x (B, n, n, channels), with zeros in the padding, and the node mask
    (B, n).
    """
    encoder = encoding if isinstance(encoding, GraphEncoding) else encoding.codec()
    if isinstance(encoder, GraphEncoding):
        layout, accept = encoder.layout, partial(as_graph, encoding=encoder)
    elif dense:
        raise InputError("factor graphs have no dense form; leave out dense=True")
    else:
        layout, accept = encoder.forms["tables"], partial(encoder.accept)
    encoded = []
    for index, graph in enumerate(items_of(graphs)):
        with located(f"graph {index}"):
            item: Any = accept(graph)
            encoded.append(encoder.encode(item))
    if not encoded:
        raise InputError("there is nothing to collate; give at least one graph")
    inputs = to_torch(layout, encoded)
    return dense_inputs(inputs) if dense else inputs


def items_of(graphs: Any) -> Any:
    return graphs.to_data_list() if hasattr(graphs, "to_data_list") else graphs


def save_checkpoint(
    network: PPGN,
    out: str | os.PathLike[str],
    *,
    encoding: GraphEncoding,
    classes: Sequence[int | str] | None = None,
    targets: Sequence[Target] | None = None,
    force: bool = False,
) -> None:
    """Write a checkpoint that `export` takes. Either `classes` or `targets` names the outputs, in order.

    It holds the config and the weights, so a network with a hook, or with a changed method or layer, is refused.
    """
    remedy = "pass the network itself to graphkiln.export.export, which takes any module as it is"
    if not isinstance(network, PPGN):
        raise InputError(f"a checkpoint holds a PPGN, and this is a {type(network).__name__}; {remedy}")
    origin = origin_of(network)
    source = getattr(origin.task, "source", Source()) if origin and _described(origin.task)[0] == encoding else Source()
    task = graph_task(network.config, encoding, network.per, classes, targets, source)
    if origin and isinstance(origin.task, GraphTask) and _described(origin.task) == _described(task):
        task = dataclasses.replace(origin.task, model=network.config)  # A molecule recipe stays one.
    rebuilt = task.network()
    if lost := next(changes(network, rebuilt), None):
        raise InputError(f"a checkpoint holds only a config and weights, so it would lose {lost}; {remedy}")
    if not alike_in_shape(network, rebuilt):
        raise InputError(
            f"the network does not take this encoding's {encoding.channels} channels to "
            f"{task.codec.output.axes[-1]} outputs through the widths of its config; "
            f"build it as PPGN(config, encoding.channels, outputs), or if you have resized a layer, {remedy}"
        )
    rebuilt.load_state_dict(network.state_dict())
    write_checkpoint(with_its_past(Checkpoint(task, rebuilt), network), Path(out), force=force)


def origin_of(module: nn.Module) -> _Origin | None:
    """The checkpoint from which `load_checkpoint` read this module, or one of its submodules."""
    return next((vars(each)[_ORIGIN] for each in module.modules() if _ORIGIN in vars(each)), None)


def with_its_past(checkpoint: Checkpoint, module: nn.Module) -> Checkpoint:
    """Carry over the loaded checkpoint's record of its training items, and of how RDKit read molecules."""
    if not (origin := origin_of(module)):
        return checkpoint
    alike = getattr(origin.task, "source", None) == getattr(checkpoint.task, "source", None)
    return dataclasses.replace(checkpoint, splits=origin.splits, readings=origin.readings if alike else None)


def graph_task(
    model: PPGNConfig,
    encoding: GraphEncoding,
    per: str,
    classes: Sequence[int | str] | None,
    targets: Sequence[Target] | None,
    source: Source,
) -> GraphTask:
    if (classes is None) == (targets is None):
        raise InputError("give either classes, for a classifier, or targets, for a regression")
    if not all(isinstance(target, Target) for target in targets or ()):
        raise InputError(f'targets is {targets!r}, but must be a list such as [Target("logS")]')
    kind: Any = task_class(f"{per}-{'regression' if classes is None else 'classification'}")
    task: GraphTask = kind(model, encoding, tuple(targets or ()) if classes is None else named(classes), source=source)
    return task


def named(classes: Sequence[int | str]) -> tuple[int | str, ...]:
    names = tuple(str(name) if isinstance(name, str) else int(name) for name in classes)
    if len(set(map(str, names))) != len(names) or len(names) < 2:
        raise InputError(f"classes is {list(names)}, but must be two or more different names")
    return names


@dataclass(frozen=True)
class Trained:
    """What `load_checkpoint` gives: the PyTorch `network`, and the arguments that `collate` and `export` take with it.

    A field that does not apply to the task is None.
    """

    network: nn.Module
    encoding: GraphEncoding | FactorEncoding | None
    classes: tuple[int | str, ...] | None
    targets: tuple[Target, ...] | None


def load_checkpoint(path: str | os.PathLike[str]) -> Trained:
    """The network of a checkpoint, or of the one inside a bundle, in evaluation mode."""
    found = read_checkpoint(path)
    vars(found.network)[_ORIGIN] = _Origin(found.task, found.splits, found.readings)
    return Trained(found.network, *_described(found.task))


def _described(task: Task) -> tuple[Any, Any, Any]:
    codec = task.codec
    encoding = getattr(codec, "encoding", None)
    encoding = FactorEncoding(codec.variable_features, codec.types) if isinstance(codec, FactorCodec) else encoding
    return encoding, getattr(codec, "classes", None), getattr(codec, "targets", None)

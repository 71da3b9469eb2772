"""A user's live module, with what they say of its inputs and outputs, as the checkpoint that `export` works on."""

import dataclasses
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphkiln.runtime.errors import CheckFailed, InputError, located
from graphkiln.runtime.readers.text.records import Record
from graphkiln.runtime.store.golden import Case
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.dataset import Dataset
from graphkiln.runtime.tasks.factors.codec import variable_labels
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.graphs.codec import Source
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.runtime.tasks.tensors import cover, dims_of
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.data.batches import to_torch
from graphkiln.train.data.splits import with_targets
from graphkiln.train.networks.changes import alike_in_shape, changes
from graphkiln.train.networks.own_module import Arguments, OwnModule
from graphkiln.train.networks.ppgn.network import PER, PPGN, dense_inputs
from graphkiln.train.task import Task
from graphkiln.train.tasks.factors.encoding import FactorEncoding
from graphkiln.train.tasks.factors.task import FactorTask
from graphkiln.train.tasks.graphs.task import GraphTask
from graphkiln.train.tasks.own_loop import graph_task, items_of, named

_HUGE, _GAP, _FEW = 1e3, 100, 3


def open_module(
    module: nn.Module,
    data: Any,
    encoding: object,
    classes: Sequence[int | str] | None,
    targets: Sequence[Target] | None,
) -> tuple[Checkpoint, list[Record]]:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32):
            raise InputError(f"{name} is {tensor.dtype} on {tensor.device}; pass module.cpu().float()")
    if isinstance(data, str) or not hasattr(data := items_of(data), "__len__") or not len(data):
        raise InputError(
            "a module needs a list of items like those that it will serve, such as read_graphs(path) gives"
        )
    source = data.source if isinstance(data, Dataset) else Source()

    task: Task
    arguments: Arguments
    if isinstance(encoding, FactorEncoding):
        if classes is None or targets is not None:
            raise InputError("a module on factor graphs gives each variable a class; give classes, and no targets")
        task, arguments = FactorTask(FGNNConfig(), encoding.codec(named(classes))), lambda x: (dict(x),)
    elif isinstance(encoding, GraphEncoding):
        config, arguments = PPGNConfig(product=False), dense_inputs  # It sets the costs, and has no colour form.
        task = graph_task(config, encoding, "graph", classes, targets, source)
    else:
        raise InputError("a module needs the encoding that it was trained with: a GraphEncoding or a FactorEncoding")

    records = accepted(task, data)
    output, dims = _first_output(module, arguments, task, records)
    if isinstance(encoding, GraphEncoding) and 2 <= output.ndim <= 4:
        task = graph_task(config, encoding, PER[output.ndim - 2], classes, targets, source)
    if output.shape != (wanted := (2, *task.codec.output.shape(dims))):
        raise InputError(
            f"for 2 items with {dims} the module gives the shape {tuple(output.shape)}, and not {wanted}; it must give "
            f"(B, outputs), (B, n, outputs) or (B, n, n, outputs), with an output for each of the classes or targets"
        )
    if isinstance(data, Dataset):
        records = _labelled(task, data.records)
    if isinstance(task, GraphTask) and type(module) is PPGN:  # If it is as it was built, the checkpoint can rebuild it.
        stock = dataclasses.replace(task, model=module.config)
        if not any(changes(module, rebuilt := stock.network())) and alike_in_shape(module, rebuilt):
            return Checkpoint(stock, module), records
    return Checkpoint(task, OwnModule(module, arguments, output.ndim)), records


def require_one_scale(codec: Codec, cases: Sequence[Case]) -> None:
    """Errors are measured against the outputs' spread. A mask of -1e9 in them would let any error pass."""
    raw = (np.ravel((case.expected - codec.offset(case.item)) / codec.scale) for case in cases if not case.edge)
    sizes = np.abs(np.concatenate([*raw]))
    sizes = np.sort(sizes[sizes > 1e-6])[_FEW - 1 : 1 - _FEW]
    if (gaps := np.flatnonzero((sizes[1:] >= _HUGE) & (sizes[1:] >= _GAP * sizes[:-1]))).size:
        small, large = sizes[gaps[0] :][:2]
        raise CheckFailed(
            f"some of the module's outputs have a size of {large:.3g} or more, and the others of {small:.3g} or less. "
            "Parity could not see an error in those, so no bundle was written. Mask a logit with -30, or after "
            "predict; and let the module give standardised targets, with their mean and deviation in each Target."
        )


def accepted(task: Task, items: Any) -> list[Record]:
    records = []
    for index, item in enumerate(items):
        with located(place := f"item {index}"):
            records.append(Record(task.codec.accept(item), None, index, place))
    return records


def _labelled(task: Task, records: list[Record]) -> list[Record]:
    """With the file's labels, if they are those of the outputs. Without, a lower precision is judged by agreement."""
    try:
        found = with_targets(records, task.codec.label if isinstance(task, GraphTask) else variable_labels)
        if known := [record for record in found if record.target is not None]:
            task.codec.trivial_outputs([record.item for record in known], [record.target for record in known])
    except InputError:
        return with_targets(records, lambda record: None)
    return found


def _first_output(
    module: nn.Module, arguments: Arguments, task: Task, records: list[Record]
) -> tuple[Tensor, dict[str, int]]:
    """On two copies of the first item, as the user's own loop would call it."""
    layout = next(iter(task.codec.forms.values()))
    with located(records[0].place):
        encoded = task.codec.encode(records[0].item)
    try:
        output = module(*arguments(to_torch(layout, [encoded] * 2)))
    except Exception as error:
        call = (
            "module(*collate(graphs, encoding, dense=True))"
            if "table" in layout
            else "module(collate(graphs, encoding))"
        )
        raise InputError(f"{call} raises {type(error).__name__}: {error}") from error
    if not isinstance(output, Tensor) or output.dtype != torch.float32:
        found = output.dtype if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"the module gives {found}; wrap it in one that gives a single tensor of float32")
    return output, {axis: n for axis, n in cover([dims_of(layout, encoded)]).items() if not axis[-1].isdigit()}

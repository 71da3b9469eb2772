"""Wraps a user's module and its encoding as the checkpoint that `export` works on.

Such a module takes the tensors that `collate` makes of graphs or factor graphs. tensors.py handles a module that has no
encoding.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.runtime.tasks.tensors import Dims, cover, dims_of
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.data.batches import to_torch
from graphkiln.train.data.splits import with_targets
from graphkiln.train.networks.changes import alike_in_shape, changes
from graphkiln.train.networks.own_module import EncodedModule, explained, squeezed
from graphkiln.train.networks.ppgn.network import PER, PPGN, dense_inputs
from graphkiln.train.original import Original
from graphkiln.train.task import Task
from graphkiln.train.tasks.factors.encoding import FactorEncoding
from graphkiln.train.tasks.factors.task import FactorTask
from graphkiln.train.tasks.graphs.task import GraphTask
from graphkiln.train.tasks.own_loop import graph_task, items_of, named

_HUGE, _GAP, _FEW = 1e3, 100, 3
_LARGEST_TRIED = 64


def require_exportable(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("the module is TorchScript; pass the nn.Module that it was made from")
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32):
            raise InputError(f"{name} is {tensor.dtype} on {tensor.device}; pass module.cpu().float()")


def require_examples(data: Any) -> None:
    if (
        isinstance(data, str | Tensor | np.ndarray | Mapping)
        or not hasattr(data := items_of(data), "__len__")
        or not len(data)
    ):
        raise InputError("a module needs a list of examples like the items that it will serve; for one, give [example]")


def open_module(
    module: nn.Module,
    data: Any,
    encoding: object,
    classes: Sequence[int | str] | None,
    targets: Sequence[Target] | None,
) -> tuple[Checkpoint, list[Record]]:
    data = items_of(data)
    source = data.source if isinstance(data, Dataset) else Source()

    task: Task
    if isinstance(encoding, FactorEncoding):
        if classes is None or targets is not None:
            raise InputError("a module on factor graphs gives each variable a class; give classes, and no targets")
        task = FactorTask(FGNNConfig(), encoding.codec(named(classes)))
    elif isinstance(encoding, GraphEncoding):
        config = PPGNConfig(**GraphTask.module_settings)  # It sets the costs.
        task = graph_task(config, encoding, "graph", classes, targets, source)
    else:
        raise InputError("a module needs the encoding that it was trained with: a GraphEncoding or a FactorEncoding")

    records = accepted(task, data)
    shape, dims = _first_output(module, task, records)
    if isinstance(encoding, GraphEncoding):
        kinds = [graph_task(config, encoding, per, classes, targets, source) for per in PER]
        fitting = (each for each in kinds if squeezed(each.codec.output.shape(dims)) == squeezed(shape))
        task = next(fitting, kinds[min(max(len(shape) - 2, 0), 2)])
    if squeezed(shape) != squeezed(wanted := (1, *task.codec.output.shape(dims))):
        raise InputError(
            f"for one item with {dims} the module gives the shape {shape}, and not {wanted}; it must give "
            f"(B, outputs), (B, n, outputs) or (B, n, n, outputs), with an output for each of the classes or targets"
        )
    if isinstance(data, Dataset):
        records = _labelled(task, data.records)
    if isinstance(task, GraphTask) and type(module) is PPGN:  # If it is as it was built, the checkpoint can rebuild it.
        stock = dataclasses.replace(task, model=module.config)
        if not any(changes(module, rebuilt := stock.network())) and alike_in_shape(module, rebuilt):
            return Checkpoint(stock, module), records
    network = encoded_module(module, task)
    if isinstance(task, GraphTask):
        network.smallest = {"nodes": min(record.item.num_nodes for record in records)}
    return Checkpoint(task, network), records


def encoded_module(module: nn.Module, task: Task) -> EncodedModule:
    def arguments(inputs: Mapping[str, Tensor]) -> tuple[Any, ...]:
        return dense_inputs(inputs)[:count] if isinstance(task, GraphTask) else (dict(inputs),)

    try:
        count = len(inspect.signature(module.forward).bind("x", "mask").args)
    except TypeError:
        count = 1
    return EncodedModule(module, next(iter(task.codec.forms.values())), arguments, task.codec.output)


def serve_small_graphs(checkpoint: Checkpoint) -> None:
    """Find the smallest graph that the module can answer. On one or two nodes it may divide by 0."""
    network, rng = checkpoint.network, np.random.default_rng(0)
    if not isinstance(network, EncodedModule) or not network.smallest:
        return
    least, network.smallest = network.smallest["nodes"], {}
    original = Original(checkpoint, "float32")
    for n in range(min(least - 1, _LARGEST_TRIED), 0, -1):
        with suppress(InputError), network.borrowed():
            if np.isfinite(original(checkpoint.task.invent([{"nodes": n}], 1, rng)[0].item)).all() or n > 2:
                continue
        network.smallest = {"nodes": n + 1 if n < _LARGEST_TRIED else least}
        return


def require_one_scale(codec: Codec, cases: Sequence[Case]) -> None:
    """Refuse outputs of which some are huge, as from a mask of -1e9. They inflate the spread, and hide errors."""
    real = [case for case in cases if not case.edge]
    raw = [[np.ravel((case.expected - codec.offset(case.item)) / codec.scale)] for case in real]
    if isinstance(codec, TensorCodec):  # Each of its outputs has spreads of its own.
        raw = [list(codec.output.split(case.expected, case.item.sizes)) for case in real]
    for output in zip(*raw, strict=True):
        sizes = np.abs(np.concatenate(output, axis=None))
        sizes = np.sort(sizes[sizes > 1e-6])[_FEW - 1 : 1 - _FEW]
        if (gaps := np.flatnonzero((sizes[1:] >= _HUGE) & (sizes[1:] >= _GAP * sizes[:-1]))).size:
            small, large = sizes[gaps[0] :][:2]
            raise CheckFailed(
                f"some of the module's outputs have a size of {large:.3g} or more, and the others of {small:.3g} or "
                "less. Parity could not see an error in those, so no bundle was written. Mask a logit with -30, or "
                "after predict; and let the module give standardised targets."
            )


def accepted(task: Task, items: Any) -> list[Record]:
    records = []
    for index, item in enumerate(items):
        with located(place := f"item {index}"):
            records.append(Record(task.codec.accept(item), None, index, place))
    return records


def _labelled(task: Task, records: list[Record]) -> list[Record]:
    """Attach the file's labels, if they match the outputs. Without labels, lower precisions go by agreement."""
    try:
        found = with_targets(records, task.codec.label if isinstance(task, GraphTask) else variable_labels)
        if known := [record for record in found if record.target is not None]:
            task.codec.trivial_outputs([record.item for record in known], [record.target for record in known])
    except InputError:
        return with_targets(records, lambda record: None)
    return found


def _first_output(module: nn.Module, task: Task, records: list[Record]) -> tuple[tuple[int, ...], Dims]:
    """Call the module on a large item, as the user's loop would. Return the output's shape and the item's sizes."""
    layout, network = next(iter(task.codec.forms.values())), encoded_module(module, task)
    record = max(records[:16], key=lambda record: task.codec.sizes(record.item).get("nodes", 0))
    with located(record.place):
        encoded = task.codec.encode(record.item)
    call = (
        "module(*collate(graphs, encoding, dense=True))" if "table" in layout else "module(collate(graphs, encoding))"
    )
    with explained(call):
        output = module(*network.arguments(to_torch(layout, [encoded])))
    if not isinstance(output, Tensor) or output.dtype != torch.float32:
        found = output.dtype if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"the module gives {found}, and with an encoding it must give one tensor of float32; "
            "for any other result, export it from examples of its own tensors"
        )
    dims = cover([dims_of(layout, encoded)])
    return tuple(output.shape), {axis: n for axis, n in dims.items() if not axis[-1].isdigit()}

"""The networks that are checked, and their exports. None may be near a limit of parity, or it would fail by chance."""

import dataclasses
import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.export.exporter import export
from graphkiln.runtime.errors import GraphkilnWarning
from graphkiln.runtime.items.graph import Graph
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.runtime.tasks.factors.config import FGNNConfig
from graphkiln.runtime.tasks.graphs.config import PPGNConfig
from graphkiln.runtime.tasks.graphs.encoding import GraphEncoding
from graphkiln.runtime.tasks.graphs.regression import Target
from graphkiln.tools.gpu_check.molecules import molecules
from graphkiln.tools.gpu_check.plan import PRECISIONS, Setting
from graphkiln.tools.gpu_check.timing import MOST_ITEMS
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.task import Task
from graphkiln.train.tasks.decoding.objective import MixedData
from graphkiln.train.tasks.decoding.sum_product_task import SumProductTask
from graphkiln.train.tasks.decoding.task import ChannelData, DecodingTask
from graphkiln.train.tasks.graphs.regression import RegressionTask

_Made = tuple[Checkpoint, list[Any], str]  # A network, its items, and its description in the report.


def export_network(setting: Setting, network: str) -> dict[str, Any]:
    torch.manual_seed(0)
    checkpoint, items, description = _MAKERS[network](setting)
    write_checkpoint(checkpoint, folder := setting.folder / network, force=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GraphkilnWarning)
        reports = export(folder, items, out=setting.bundle(network), precision=PRECISIONS, buckets=2)
    fields = "backend", "precision", "max_error", "mean_error", "agreement"
    margins = [{name: getattr(each, name) for name in fields} | {"sound": each.passed} for each in reports]
    return {"description": description, "on_the_cpu": margins}


def _ppgn(setting: Setting, **changes: Any) -> _Made:
    graphs = [Graph(each.num_nodes, each.edges, each.node_labels) for each in molecules(_count(setting))]
    return _seeded_ppgn(setting, dataclasses.replace(PPGNConfig.preset("network-1"), **changes), graphs)


def _qm9(setting: Setting) -> _Made:
    """Parity is always checked on generated molecules. If GRAPHKILN_DATA has QM9, throughput is timed on that."""
    many, origin = molecules(_count(setting) if setting.rehearsal else 2000), "generated"
    graphs, real = many[: _count(setting)], Path(os.environ.get("GRAPHKILN_DATA", ""), "graphs/qm9/qm9_full.npz")
    if not (path := setting.artifacts / "qm9").exists():
        config = PPGNConfig(48, pooling="sum", sum_scale=0.1, radial_basis=16)
        checkpoint, _, description = _seeded_ppgn(setting, config, graphs)
    else:
        checkpoint, description = read_checkpoint(path), "the shipped PPGN for QM9"
        if real.exists():
            records = checkpoint.task.examples(real, ReadOptions(), 0)
            many, origin = [records[k].item for k in np.random.default_rng(0).permutation(len(records))], "real"
    setting.many_items("qm9").write_bytes(pickle.dumps(many[:MOST_ITEMS]))
    return checkpoint, graphs, f"{description}, timed on {origin} molecules"


def _seeded_ppgn(setting: Setting, config: PPGNConfig, graphs: list[Graph]) -> _Made:
    config = dataclasses.replace(config, width=32, blocks=2) if setting.rehearsal else config
    checkpoint = _seeded(RegressionTask(config, GraphEncoding.fit(graphs), (Target("a"), Target("b"))))
    _fit_heads(checkpoint, graphs)
    return checkpoint, graphs, f"a seeded PPGN, {config.blocks} blocks of {config.width}"


@torch.no_grad()
def _fit_heads(checkpoint: Checkpoint, graphs: list[Graph]) -> None:
    """The outputs become the sum and the difference of the pooled features' first two principal components.

    A random head gives all graphs nearly one answer, and bf16's rounding is then 2% of their spread: just the limit.
    """
    original, seen = Original(checkpoint, "float32"), list[torch.Tensor]()
    for head in original.network.get_submodule("heads").children():
        head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for graph in graphs:
        original(graph)
    features = torch.cat(seen).reshape(len(graphs), -1).double()
    _, sizes, (first, second, *_) = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    heads = [weight for weight in checkpoint.network.get_submodule("heads").parameters() if weight.ndim == 2]
    scaled = torch.stack([first + second, first - second]) * len(graphs) ** 0.5 / sizes[0]
    for weight, part in zip(heads, scaled.chunk(len(heads), dim=1), strict=True):
        weight.copy_(part)


def _decoder(setting: Setting) -> _Made:
    if (path := setting.artifacts / "ldpc").exists():
        checkpoint, description = read_checkpoint(path), "the shipped decoder"
    else:
        checkpoint, description = _seeded(SumProductTask(DecoderConfig(), MixedData())), "a seeded decoder"
    return checkpoint, _words(checkpoint.task, _count(setting)), description


def _fgnn(setting: Setting) -> _Made:
    """The recipe `ldpc` with fewer rounds, trained until few of its decisions are close."""
    config = FGNNConfig(32, 1, 1 if setting.rehearsal else 4, aggregate="sum", node_mlp=True, reinject=True)
    task = DecodingTask(config, ChannelData(words_per_epoch=800))
    network = task.network()
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for [batch] in task.Batches(task.codec.code, task.channel, 8).epoch(np.random.default_rng(0)):
        optimiser.zero_grad()
        task.loss(network, batch)[0].backward()
        optimiser.step()
    description = f"an FGNN decoder of width {config.width} with repeats={config.repeats}, briefly trained"
    return Checkpoint(task, network.eval()), _words(task, _count(setting)), description


def _seeded(task: Task) -> Checkpoint:
    network = task.network().eval()
    for weight in network.parameters():
        if not weight.any():  # Zeros would hide a missing mask, and the decoder's corrections.
            torch.nn.init.normal_(weight, std=0.01)
    return Checkpoint(task, network)


def _words(task: Task, count: int) -> list[Any]:
    return [record.item for record in task.invent([], count, np.random.default_rng(0))]


def _count(setting: Setting) -> int:
    return 12 if setting.rehearsal else 100


_MAKERS = {
    "ppgn": _ppgn,
    "qm9": _qm9,
    "decoder": _decoder,
    "normalise": lambda setting: _ppgn(setting, normalise=True, epsilon=0.01),  # The default magnifies rounding.
    "fgnn": _fgnn,
}

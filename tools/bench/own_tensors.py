"""The peers for a module that takes tensors of its own. Each is called as its user would call it, on one item."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from graphkiln.export.static import quiet
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.trees import built, leaves_of
from graphkiln.runtime.tasks.tensors import Tensors
from graphkiln.tools.bench.contenders import COMPILED, EAGER, Contender, PlainOnnx
from graphkiln.tools.bench.pytorch import save_plainly
from graphkiln.train.tasks.tensors.network import TensorModule, tensors_of


def as_given(codec: TensorCodec, item: Arguments) -> tuple[Any, ...]:
    leaves = [x.item() if leaf.number else x.copy() for leaf, x in zip(codec.inputs, item.arrays, strict=True)]
    return tuple(built(codec.takes, leaves, item.sizes).values())


class EagerModule(Contender):
    batches = (1,)

    def __init__(self, network: TensorModule, *, compiled: bool) -> None:
        self.name, self.codec = COMPILED if compiled else EAGER, network.codec
        self.module: Any = torch.compile(network.module, options={"freezing": True}) if compiled else network.module

    @torch.inference_mode()
    def answer(self, items: Sequence[Any], batch: int = 1) -> Sequence[Any]:
        return [self.clocked(self._run, item) for item in items]

    def _run(self, item: tuple[Any, ...]) -> Any:
        given, count = [_tensors(x) for x in item], self.codec.positional
        return self.module(*given[:count], **dict(zip(self.codec.takes["keys"][count:], given[count:], strict=True)))


def _tensors(x: Any) -> Any:
    return torch.from_numpy(x) if isinstance(x, np.ndarray) else tree_map_only(np.ndarray, torch.from_numpy, x)


class PlainModule(Contender):
    """The plain export, in the engine of `peer`."""

    batches = (1,)

    def __init__(self, peer: PlainOnnx, codec: TensorCodec) -> None:
        self.name, self.codec = peer.name, codec
        self.run, self.names = peer.open(peer.file(peer.folder, padded=False))

    def answer(self, items: Sequence[Any], batch: int = 1) -> Sequence[Any]:
        found = []
        for item in items:
            arrays = leaves_of(self.codec.by_position, item)
            each = zip(self.codec.program_inputs, self.codec.inputs, arrays, strict=True)
            feeds: Tensors = {name: np.asarray(x, leaf.dtype) for name, leaf, x in each if name in self.names}
            found.append(built(self.codec.gives, list(self.clocked(self.run, feeds)), {}))
        return found


class _Flat(nn.Module):
    def __init__(self, network: TensorModule) -> None:
        super().__init__()
        self.network = network

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        each = zip(self.network.codec.inputs, tensors, strict=True)
        sizes = {
            axis: n for leaf, x in each for axis, n in zip(leaf.axes, x.shape, strict=True) if isinstance(axis, str)
        }
        return tuple(self.network.results(tensors, sizes))


def export_module_plainly(network: TensorModule, item: Arguments, folder: Path) -> None:
    """Export without the module's checks on values, which PyTorch would refuse. An existing file is kept."""
    if (file := PlainOnnx.file(folder, padded=False)).exists():
        return
    free, inputs = torch.export.Dim.AUTO, network.codec.inputs
    dynamic = tuple({k: free for k, axis in enumerate(leaf.axes) if isinstance(axis, str)} for leaf in inputs)
    with quiet(), network.borrowed():
        captured = torch.export.export(_Flat(network), tuple(tensors_of(item)), dynamic_shapes=(dynamic,))
        save_plainly(captured, list(network.codec.program_inputs), file)

"""The peers that PyTorch provides: the training module, eager or compiled, and its ordinary export."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphkiln.export.static import StaticNetwork, capture, in_precision, quiet
from graphkiln.runtime.tasks.tensors import Tensors
from graphkiln.tools.bench.contenders import COMPILED, EAGER, Peer, PlainOnnx
from graphkiln.train.checkpoint import Checkpoint
from graphkiln.train.networks.own_module import OwnModule


class PyTorch(Peer):
    def __init__(self, checkpoint: Checkpoint, device: str, *, compiled: bool, precision: str = "fp32") -> None:
        super().__init__(checkpoint.task.codec)
        self.task, self.device, self.precision = checkpoint.task, device, precision
        self.name = (COMPILED if compiled else EAGER) + (" on the GPU" if device == "cuda" else "")
        self.structure = {name: tensor.to(device) for name, tensor in self.task.structure.items()}
        if own := isinstance(checkpoint.network, OwnModule):  # It is never copied, and may have no masks.
            self.batches = (1,)
        network = in_precision(checkpoint.network, precision, {})
        self.network: Any = network if own else copy.deepcopy(network).to(device).requires_grad_(False)
        if compiled:
            torch.compiler.reset()
            self.network = self.compiled(self.network)

    def compiled(self, function: Any) -> Any:
        options: Any = {"triton.cudagraphs": True} if self.device == "cuda" else {"freezing": True}
        return torch.compile(function, options=options)

    @torch.inference_mode()
    def run(self, feeds: Tensors, padded: bool) -> np.ndarray:
        inputs = {name: torch.from_numpy(array).to(self.device) for name, array in feeds.items()}
        output: np.ndarray = (
            self.network((inputs if padded else self.task.unpadded(inputs)) | self.structure).cpu().numpy()
        )
        return output


def export_plainly(checkpoint: Checkpoint, folder: Path, *, batches: bool) -> None:
    """Export one ONNX file for single items, and with `batches` one for batches. Existing files are kept."""
    for padded in (False, True)[: 1 + batches]:
        if (file := PlainOnnx.file(folder, padded)).exists():
            continue
        network = StaticNetwork(checkpoint, next(iter(checkpoint.task.codec.forms)), blocks=False)
        if not padded:
            needed = checkpoint.task.unpadded(dict.fromkeys(network.layout, torch.zeros(0)))
            network.layout = {name: network.layout[name] for name in needed}
        with quiet():
            save_plainly(capture(network, network.layout), list(network.layout), file)


def save_plainly(captured: torch.export.ExportedProgram, inputs: list[str], file: Path) -> None:
    program = torch.onnx.export(captured, input_names=inputs, verbose=False)
    assert program is not None
    file.parent.mkdir(exist_ok=True)
    program.save(draft := file.with_suffix(".partial"))
    draft.rename(file)

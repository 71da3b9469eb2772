"""The original of a bundle: the network in its checkpoint, or the user's module, given again."""

import warnings
from contextlib import suppress

from torch import nn

from graphkiln.export.capture.raising import raise_program
from graphkiln.export.module import encoded_module, require_exportable
from graphkiln.runtime.errors import GraphkilnWarning, InputError
from graphkiln.runtime.program.types import Declined
from graphkiln.runtime.store.bundle import CHECKPOINT, Bundle
from graphkiln.runtime.store.manifest import WEIGHTS
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint, read_task, read_tensors
from graphkiln.train.networks.own_module import OwnModule
from graphkiln.train.tasks.tensors.network import TensorModule
from graphkiln.train.tasks.tensors.task import TensorTask


def original_of(bundle: Bundle, module: object = None) -> Checkpoint:
    if module is None:
        return read_checkpoint(bundle.path)
    if not isinstance(module, nn.Module):
        raise InputError(f"the original is a {type(module).__name__}, and must be the nn.Module that was exported")
    if not bundle.checkpoint_manifest().module:
        raise InputError(f"{bundle.path} holds its own original; give no module")
    require_exportable(module)
    task, stored, own = read_task(bundle.path), read_tensors(bundle.path / CHECKPOINT / WEIGHTS), module.state_dict()
    if name := next((name for name, x in stored.items() if name not in own or not x.equal(own[name])), None):
        note = f"the module's {name} is not the one that was exported; it must come with its trained weights"
        warnings.warn(note, GraphkilnWarning, stacklevel=2)
    network: OwnModule
    if isinstance(task, TensorTask):
        network = TensorModule(module, task.codec, [case.item for case in bundle.cases(8)])
    else:
        network = encoded_module(module, task)
    network.smallest = bundle.manifest.smallest
    with suppress(Declined):
        raise_program(task, network)  # That finds its checks, which invented cases need not pass.
    return Checkpoint(task, network)

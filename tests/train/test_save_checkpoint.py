"""A checkpoint holds a config and weights. Whatever else decides a network's answers must stop it being saved."""

import pytest
import torch
from torch import nn

from graphkiln.runtime import InputError
from graphkiln.train import PPGN, GraphEncoding, PPGNConfig, save_checkpoint
from support import ring

ENCODING = GraphEncoding.fit([ring(3)])


class Doubled(PPGN):
    def forward(self, x, mask=None):
        return 2 * super().forward(x, mask)


class WithATrainingStep(PPGN):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rate = 1e-3

    def training_step(self, batch):
        return self(batch).sum()


def stock(kind=PPGN):
    return kind(PPGNConfig(width=4, blocks=2), ENCODING.channels, 2)


CHANGES = {
    "`forward` of the network": lambda net: setattr(net, "__class__", Doubled),
    "hook on the network": lambda net: net.register_forward_hook(lambda *given: given[2].clamp(max=1e6)),
    "hook on the submodule blocks.1.m1": lambda net: net.blocks[1].m1.register_forward_pre_hook(lambda *_: None),
    "`_combine` of the submodule blocks.0": lambda net: setattr(net.blocks[0], "_combine", lambda m, pairs: m[0]),
    "`activate` of the submodule heads.0": lambda net: setattr(net.heads[0], "activate", True),
    "`config` of the submodule blocks.1": lambda net: setattr(net.blocks[1], "config", PPGNConfig(normalise=True)),
    "Identity in place of a Linear": lambda net: setattr(net.blocks[1], "m4_input", nn.Identity()),
    "heads.0.1, which was added": lambda net: net.heads[0].append(nn.Tanh()),
    "removal of the submodule blocks.0.m1.1": lambda net: net.blocks[0].m1.pop(1),
    "the tensor gain": lambda net: net.register_buffer("gain", torch.ones(1)),
    "removal of the tensor heads.0.0.bias": lambda net: setattr(net.heads[0][0], "bias", None),
    "submodule heads.0.0": lambda net: nn.utils.parametrizations.weight_norm(net.heads[0][0]),
}


@pytest.mark.parametrize("lost", CHANGES)
def test_what_would_be_lost_is_named(lost, tmp_path):
    CHANGES[lost](network := stock())
    with pytest.raises(InputError, match=rf"would lose .*{lost}.*graphkiln\.export\.export"):
        save_checkpoint(network, tmp_path / "c", encoding=ENCODING, classes=[0, 1])
    assert not list(tmp_path.iterdir())


def test_a_method_that_was_replaced_on_the_class_would_be_lost_too(tmp_path, monkeypatch):
    network = stock()
    monkeypatch.setattr(type(network.blocks[0]), "_combine", lambda self, factors, pairs: factors[0])
    with pytest.raises(InputError, match=r"would lose the changed `_combine` of the submodule blocks\.0"):
        save_checkpoint(network, tmp_path / "c", encoding=ENCODING, classes=[0, 1])


def test_another_module_is_pointed_to_export(tmp_path):
    with pytest.raises(InputError, match=r"this is a Sequential; .*export"):
        save_checkpoint(nn.Sequential(stock()), tmp_path / "c", encoding=ENCODING, classes=[0, 1])


def test_a_subclass_that_only_adds_methods_is_saved(tmp_path):
    save_checkpoint(stock(WithATrainingStep), tmp_path / "c", encoding=ENCODING, classes=[0, 1])
    assert (tmp_path / "c/weights.safetensors").exists()

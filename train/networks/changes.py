"""Finds what a network would lose if it were rebuilt from its config and weights, such as a hook."""

import inspect
from collections.abc import Iterator

from torch import nn

_PLAIN = bool, int, float, str, tuple, type(None)
# A layer's sizes are those of its weights, which `alike_in_shape` checks.
_HARMLESS = "__init__", "__repr__", "extra_repr", "training", "in_features", "out_features"


def changes(network: nn.Module, rebuilt: nn.Module) -> Iterator[str]:
    """Each difference that could change an answer. Methods and attributes that are only added change none."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        yield "the forward hook that is registered for all modules"
    ours, theirs = (dict(each.named_modules(remove_duplicate=False)) for each in (network, rebuilt))
    for path, module in ours.items():
        where, stock = f"the submodule {path}" if path else "the network", theirs.get(path)
        if stock is None:
            yield f"{where}, which was added"
        elif not isinstance(module, type(stock)):
            yield f"{where}, which is a {type(module).__name__} in place of a {type(stock).__name__}"
        else:
            if module._forward_hooks or module._forward_pre_hooks:
                yield f"the forward hook on {where}"
            yield from (f"the changed `{name}` of {where}" for name in _overridden(module, stock))
    yield from (f"the removal of the submodule {path}" for path in theirs if path not in ours)
    has, needs = network.state_dict().keys(), rebuilt.state_dict().keys()
    yield from (f"the tensor {name}" for name in has - needs)
    yield from (f"the removal of the tensor {name}" for name in needs - has)


def alike_in_shape(network: nn.Module, rebuilt: nn.Module) -> bool:
    return all(tensor.shape == rebuilt.get_parameter(name).shape for name, tensor in network.state_dict().items())


def _overridden(module: nn.Module, stock: nn.Module) -> Iterator[str]:
    for name in dir(type(stock)):
        own, usual = inspect.getattr_static(module, name), inspect.getattr_static(stock, name)
        if name not in _HARMLESS and callable(usual) and (own is not usual or _patched(name, usual)):
            yield name
    for name, usual in vars(stock).items():
        settings = isinstance(usual, _PLAIN) or name == "config"
        if settings and name[0] != "_" and name not in _HARMLESS and getattr(module, name, None) != usual:
            yield name


def _patched(name: str, method: object) -> bool:
    """Whether a method was replaced on its class. The rebuilt network has that patch; a new process would not."""
    runs = name in ("forward", "trace") or (name[0] == "_" and name[1] != "_" and not hasattr(nn.Module, name))
    home = method.__globals__.get("__name__", "") if inspect.isfunction(method) else "torch."
    return runs and not home.startswith(("graphkiln.", "torch."))

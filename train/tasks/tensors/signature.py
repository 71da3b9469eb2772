"""Reads a module's signature off examples: its arguments, which of their axes are sizes, and what it returns."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.arrays import as_array
from graphkiln.runtime.program.types import Axis
from graphkiln.runtime.tasks.modules.codec import Arguments, TensorCodec
from graphkiln.runtime.tasks.modules.leaves import Leaf
from graphkiln.runtime.tasks.modules.trees import Tree, described, ends
from graphkiln.train.networks.own_module import explained
from graphkiln.train.tasks.tensors.network import arguments, tensors_of

_CONSTANTS = type(None), bool, int, float, str


def read_signature(module: nn.Module, examples: Sequence[Any]) -> tuple[TensorCodec, list[Arguments]]:
    """The module's codec, and the examples as items.

    The outputs get the first example's shapes. Which of their axes vary is found later, when export captures the
    module.
    """
    bound = []
    for k, example in enumerate(examples):
        with located(f"example {k}"):
            bound.append(_bound(module, example))
    takes = described(bound[0][0], "", lambda value, name: {"name": name})
    seen: dict[int, tuple[Tree, list[Any]]] = {}
    for k, (named, _) in enumerate(bound):
        with located(f"example {k} is unlike the first"):
            for end, value, _ in ends(takes, named):
                seen.setdefault(id(end), (end, []))[1].append(value)
    codec, items = TensorCodec(takes, bound[0][1], _leaves(list(seen.values())), {}, ()), []
    for k, (named, _) in enumerate(bound):
        with located(f"example {k}"):
            items.append(codec.accept(named))
    for k, item in reversed(list(enumerate(items))):  # Only the examples must pass the module's own checks.
        with located(f"example {k}"), explained("the module"):
            args, kwargs = arguments(codec, tensors_of(item), item.sizes)
            returned = module(*args, **kwargs)
    return _giving(codec, returned), items


def _bound(module: nn.Module, example: Any) -> tuple[dict[str, Any], int]:
    """The arguments by name, in the signature's order; and how many go by position."""
    args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
    args, signature = args if isinstance(args, tuple | list) else [args], inspect.signature(module.forward)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"it does not fit forward({', '.join(signature.parameters)}): {error}. An example is a tuple of arguments, "
            "or a dict of keywords; if the one argument is itself a list or a dict, give (argument,)"
        ) from None
    names = [name for name in bound.arguments if signature.parameters[name].kind < inspect.Parameter.VAR_POSITIONAL]
    names += [f"args{k}" for k in range(len(bound.args))]
    return dict(zip(names, bound.args, strict=False)) | bound.kwargs, len(bound.args)


def _leaves(seen: list[tuple[Tree, list[Any]]]) -> tuple[Leaf, ...]:
    """Describe the tensors among the arguments.

    `seen` has each end of the arguments' tree, with its value in each example. Each end is marked in place as a size, a
    constant or a tensor.
    """
    found = [(end, end.pop("name"), values) for end, values in seen]
    arrays = {name: _arrays(name, values) for _, name, values in found if type(values[0]) not in _CONSTANTS}
    sizes = _named([list(zip(*(x.shape for x in own), strict=True)) for own in arrays.values()])
    leaves: list[Leaf] = []
    for end, name, values in found:
        if name not in arrays and type(values[0]) is int and tuple(values) in sizes:
            end["size"] = sizes[tuple(values)]
        elif (
            name not in arrays
            and all(type(x) in _CONSTANTS and x == values[0] for x in values)
            and values[0] not in (np.inf, -np.inf)
        ):
            end["value"] = values[0]
        else:  # A number that varies travels as a tensor.
            own, end["leaf"] = arrays.get(name) or _arrays(name, values), len(leaves)
            dims = tuple((sizes.get(each, each[0]),) for each in zip(*(x.shape for x in own), strict=True))
            dtype = "float32" if any(x.dtype.kind == "f" for x in own) else own[0].dtype.name
            leaves.append(Leaf(name, dtype, dims, any(np.isinf(x).any() for x in own), number=name not in arrays))
    if not leaves:
        raise InputError("the examples hold no tensor; each must be the arguments of forward for one item")
    return tuple(leaves)


def _arrays(name: str, values: list[Any]) -> list[np.ndarray]:
    for k, value in enumerate(values):
        if not isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | int | float):
            raise InputError(
                f"example {k}: {name} is of the type {type(value).__name__}. An argument may be a tensor, a number, "
                "a list, tuple or dict of those, or a setting that is the same in all examples. For a module that "
                "takes graphkiln's graphs, give `encoding` too"
            )
    arrays = [as_array(name, value) for value in values]
    if len(ranks := sorted({x.ndim for x in arrays})) > 1:
        raise InputError(f"{name} has {ranks[0]} dimensions in one example, and {ranks[1]} in another")
    if any(x.dtype.kind not in "biuf" for x in arrays) or not any(x.size for x in arrays):
        raise InputError(f"{name} must hold real numbers, in one example at least")
    return arrays


def _named(tensors: Sequence[Sequence[tuple[int, ...]]]) -> dict[tuple[int, ...], Axis]:
    """For each tensor and each axis, its length in each example -> a name for each that varies.

    `nodes` is the first that stands twice in a tensor, or else the first of all.
    """
    varying = list(dict.fromkeys(axis for own in tensors for axis in own if len(set(axis)) > 1))
    varying.sort(key=lambda axis: -max(own.count(axis) for own in tensors))
    return {axis: f"size{k}" if k else "nodes" for k, axis in enumerate(varying)}


def _giving(codec: TensorCodec, returned: Any) -> TensorCodec:
    leaves: list[Leaf] = []

    def end(value: Any, name: str) -> Tree:
        if value is None:
            return {"value": None}
        if not isinstance(value, Tensor) or value.is_complex() or value.is_sparse:
            raise InputError(
                f"the module's {name} is of the type {type(value).__name__}; it must return dense tensors of real "
                "numbers, or lists, tuples or dicts of them"
            )
        dtype = "float32" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")
        leaves.append(Leaf(name, dtype, tuple((n,) for n in value.shape)))
        return {"leaf": len(leaves) - 1}

    gives = described(returned, "" if isinstance(returned, Mapping) else "output", end)
    if not leaves:
        raise InputError("the module returns no tensor")
    return replace(codec, gives=gives, outputs=tuple(leaves))


def guessed_sizes(codec: TensorCodec) -> Iterator[TensorCodec]:
    """Guess which axis is the nodes, likeliest first.

    Examples that all have one shape do not show it, but the kernels are quickest along such an axis.
    """
    counts = {n: max(leaf.axes.count(n) for leaf in codec.inputs) for leaf in codec.inputs for n in leaf.axes}
    for length in sorted(counts.keys() - {1}, key=lambda n: (-counts[n], -int(n)))[:3]:
        dims = [tuple(("nodes",) if dim == (length,) else dim for dim in leaf.dims) for leaf in codec.inputs]
        yield replace(codec, inputs=tuple(replace(x, dims=own) for x, own in zip(codec.inputs, dims, strict=True)))

"""Watches a module run, and maps each tensor that depends on the item to a view of a value in the program.

An operation is translated by its rule, or else through PyTorch's decomposition of it. If both fail, it becomes a
foreign operator.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graphkiln.export.capture.foreign import foreign
from graphkiln.export.capture.rules import RULES, parts
from graphkiln.export.capture.rules.base import Call
from graphkiln.export.capture.rules.layouts import written_through
from graphkiln.export.capture.views import Sizes, View, parts_of, positions
from graphkiln.runtime.program.operators import Op, apply
from graphkiln.runtime.program.types import Declined, IllTyped
from graphkiln.train.networks.checks import line_of, site

Found: TypeAlias = View | Declined
SAME_SHAPES = "keep every entry, and leave some out with torch.where or a mask"
_BY_VALUES = "nonzero", "masked_select", "unique", "bincount", "repeat_interleave"
_WITH_A_MASK = "write that step with a mask, or with operations that treat all positions along that size alike"
_BY_ADDING = "write that step with index_add"
# Each key is looked for in the operation's name, and in the path of the file that calls it.
_REMEDIES = {
    "torch_geometric/utils/loop.py": "pass add_self_loops=False, and put any self-loops into each item's edge_index",
    "_nested_tensor": "make the TransformerEncoder with enable_nested_tensor=False",
    "_sparse": _BY_ADDING,
    "bincount": _BY_ADDING,
}


class ByValues(Declined):
    """A shape or a branch depends on the item's values. That fits no static shape, so no other exporter can help."""


@dataclass(frozen=True)
class _Origin:
    """The operation that made a tensor which shares its memory with the first of `args`."""

    name: str
    args: Any
    kwargs: Any
    result: Any


class Recorder(TorchDispatchMode):
    """An operation that cannot be translated is no error yet. It marks only the tensors that are made from it."""

    def __init__(self, module: nn.Module, sizes: Sizes, bulk: Collection[Tensor]) -> None:
        super().__init__()
        self.sizes, self.bulk = sizes, set(map(_memory, bulk))
        self.paths = {id(each): path for path, each in module.named_modules()}
        self.known: dict[int, tuple[Tensor, Found, int]] = {}  # With the writes that its memory had had.
        self.writes: dict[int, list[Declined]] = {}  # To each memory, of what depends on the item.
        self.origins: dict[int, _Origin] = {}
        self.placed: dict[Op, Op] = {}
        self.lines: dict[Op, str] = {}
        self.products: set[Op] = set()  # Products of integers, which may overflow float32.
        self.escaped: Declined | None = None  # The first value that has left PyTorch. The run goes on.
        self.paused, self.decomposing = False, list[Any]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and importing the compiler takes seconds.

    def bind(self, tensor: Tensor, found: Found) -> None:
        self.known[id(tensor)] = tensor, found, len(self.writes.get(_memory(tensor), ()))

    def knows(self, x: Any) -> bool:
        """Whether it may depend on the item."""
        return isinstance(x, Tensor) and (id(x) in self.known or _memory(x) in self.writes)

    def traced(self, x: Any) -> View | None:
        """None for a constant."""
        if not isinstance(x, Tensor) or not x.numel():
            return None
        _, found, seen = self.known.get(id(x), (x, None, 0))
        if seen < len(writes := self.writes.get(_memory(x), [])):
            if not (origin := self.origins.get(id(x))) or origin.name not in RULES:
                raise writes[-1]
            self.bind(x, found := self._attempt(origin.name, x, RULES[origin.name], origin.args, origin.kwargs)[0])
        if isinstance(found, Declined):
            raise found
        return found

    def call(self, result: Any = None) -> Call:
        return Call(result, self.sizes, self.traced, lambda x: _memory(x) in self.bulk)

    def declined(self, what: str, remedy: str = "", kind: type[Declined] = Declined) -> Declined:
        frames = site()
        known = (own for word, own in _REMEDIES.items() if word in what or any(word in file for file, *_ in frames))
        return kind(what, self.place(), line_of(frames), next(known, remedy))

    def escape(self, what: str) -> None:
        remedy = "keep it a tensor, and take a size from a shape"
        self.escaped = self.escaped or self.declined(f"{what} that depends on the item's values", remedy, ByValues)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if self.paused:
            return function(*args, **kwargs)
        with self.pause():
            in_place = name.endswith("_") and not name.endswith("__")
            written = args[0] if in_place else kwargs.get("out")
            name = name.removesuffix("_") if in_place else name
            if name.startswith("_assert") or name == "_linalg_check_errors":
                return None
            if torch.Tag.inplace_view in function.tags:
                self.origins.pop(id(written), None)
                written = None
            if torch.Tag.nondeterministic_seeded in function.tags:
                remedy = "pass the noise as an input; F.dropout needs training=self.training"
                for tensor in tree_leaves(result := function(*args, **kwargs)):
                    self.bind(tensor, self.declined(f"{name}, which draws random numbers", remedy))
            elif any(map(self.knows, tree_leaves((args, kwargs)))):
                result = self._record(name, function, args, kwargs, written)
            else:
                result = self._constant(name, function(*args, **kwargs), args)
            if function.is_view or name.startswith("unsafe_split"):
                self.origins |= {id(each.result): each for each in _views(name, args, kwargs, result)}
            return result

    def part(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raised = not self.paused
        with self.pause():
            raised = raised and any(map(self.knows, tree_leaves((args, kwargs))))
            name, result = function.__name__, function(*args, **kwargs)
            if raised and result.numel():
                self.bind(result, self._attempt(name, result, parts.RULES[name], args, kwargs)[0])
            return result

    def _constant(self, name: str, result: Any, args: Any) -> Any:
        if name == "slice" and self.call().is_a_size(result.shape[args[1]]) and result.shape != args[0].shape:
            self.bind(result, self._attempt(name, result, RULES[name], args, {})[0])  # A table of positions.
        if name.startswith("empty"):
            return result.zero_()
        if name in ("arange", "linspace") and self.call().is_a_size(len(result)):
            first, step = result[0].item(), (result[-1].item() - result[0].item()) / (len(result) - 1)
            numbers = positions(parts_of(len(result), self.sizes)[0])
            stepped = partial(_stepped, first, step)
            self.bind(result, self._attempt(name, result, Call.pointwise, (stepped, numbers), {})[0])
        return result

    def _record(self, name: str, function: Any, args: Any, kwargs: Any, written: Tensor | None) -> Any:
        constant = written is not None and not self.knows(written)  # Until now, so the rule needs its old values.
        before = [x.clone() if constant and id(x) == id(written) else x for x in args]
        wholes = (
            []
            if written is None or not written.numel()
            else [(each, self._now(each.args[0])) for each in self._origins(written)]
        )
        result = function(*args, **kwargs)
        if not any(isinstance(x, Tensor) for x in tree_leaves(result)):
            self.escape("a number" if name == "_local_scalar_dense" else f"a result of {name}")
            return result
        found = self._raised(name, function, result, before, kwargs)
        if name in ("mul", "pow") and result.dtype in (torch.int32, torch.int64):
            self.products |= {own.op for own in found if isinstance(own, View)}
        if written is not None:
            note = self.declined(f"{name} on a tensor that is also read through another view", "write to a clone")
            self.writes.setdefault(_memory(written), []).append(note)
        for tensor, own in zip(tree_leaves(result), found, strict=False):
            if isinstance(tensor, Tensor):
                self.bind(tensor, own)
        for origin, whole in wholes:
            if isinstance(whole, Declined):
                found = [whole]
            elif isinstance(found[0], View):
                given = origin.name, whole, found[0], *origin.args[1:]
                found = self._attempt(name, origin.args[0], written_through, given, origin.kwargs)
            self.bind(origin.args[0], found[0])
        return result

    def _origins(self, tensor: Tensor) -> Iterator[_Origin]:
        while origin := self.origins.get(id(tensor)):
            yield origin
            tensor = origin.args[0]

    def _now(self, tensor: Tensor) -> Found:
        return self._attempt("a constant", tensor, Call.view, (tensor,), {})[0]

    def _raised(self, name: str, function: Any, result: Any, args: Any, kwargs: Any) -> list[Found]:
        """A view or a refusal for each of the operation's results. The list is empty if they are constants."""
        count, given = len(tree_leaves(result)), tree_leaves((args, kwargs))
        by_truths = name == "index" and any(x.dtype == torch.bool for x in args[1] if x is not None)
        if by_truths or (torch.Tag.dynamic_output_shape in function.tags and any(word in name for word in _BY_VALUES)):
            what = "an index of truth values" if by_truths else name.strip("_2")
            self.escaped = self.escaped or self.declined(
                f"{what}, whose shape depends on the item's values", SAME_SHAPES, ByValues
            )
            return [self.escaped] * count
        if "empty" in name:  # Whatever the memory held would be taken for a constant.
            result.zero_()
        if not any(x is not None and x.numel() for x in tree_leaves(result)):
            return []
        plain = function.namespace == "aten" and "out" not in kwargs and function._overloadname != "other"
        found = self._attempt(name, result, RULES[name], args, kwargs) if plain and name in RULES else None
        if found is not None and not (found and isinstance(found[0], Declined)):
            return found
        try:
            list(map(self.traced, given))  # An earlier cause comes first.
        except Declined as earlier:
            return [earlier] * count
        if function._schema.is_mutable:
            function = getattr(getattr(torch.ops.aten, name, None), function._overloadname, None) if plain else None
        if function and (steps := self._decomposed(function, args, kwargs)):
            return steps
        if function and not function.is_view and not self.decomposing:
            last = self._attempt(name, result, foreign, (function, args, kwargs, line_of(site())), {})
            return last if isinstance(last[0], View) or not found else found
        return found or [self.declined(f"the operator {name}", "write that step with other operators")] * count

    def _decomposed(self, function: Any, args: Any, kwargs: Any) -> list[Found] | None:
        steps = (
            function.impl_aten
            if function.namespace == "prims"
            else decomposition_table.get(function, function.decompose)
        )
        if function in self.decomposing:
            return None
        escaped, self.paused = self.escaped, False
        self.decomposing.append(function)
        try:
            with suppress(Exception):  # It then stays whole.
                with self:
                    results = tree_leaves(steps(*args, **kwargs))
                self.paused = True
                if self.escaped is escaped and isinstance(results[0], Tensor) and self.call().view(results[0]):
                    return [self._now(x) for x in results]
            return None
        finally:
            self.escaped, self.paused = escaped, True
            self.decomposing.pop()

    def _attempt(self, name: str, result: Any, rule: Any, args: Any, kwargs: Any) -> list[Found]:
        count = len(tree_leaves(result))
        try:
            found = rule(self.call(result), *args, **kwargs)
        except Declined as earlier:
            return [earlier] * count
        except IllTyped as error:
            found = [error] * count
        except (TypeError, AttributeError, ValueError, IndexError):
            found = [IllTyped(f"{name} with these arguments")] * count
        if found is None:
            return []
        found = [found] if isinstance(found, View) else found
        found += [IllTyped(f"a further result of {name}")] * (count - len(found))
        place, line = self.place(), line_of(site())

        def finished(x: View | IllTyped) -> Found:
            if isinstance(x, View):
                return replace(x, op=self._at(x.op, place, line))
            (declined := self.declined(str(x) if name in str(x) else f"{name} ({x})", _WITH_A_MASK)).__cause__ = x
            return declined

        return list(map(finished, found))

    def _at(self, op: Op, place: str, line: str) -> Op:
        """Mark the operators that a rule has just added with their submodule and source line."""
        if op not in self.placed:
            self.placed[op] = new = op.reading(lambda x: self._at(x, place, line)).changed(place=place)
            self.placed[new], self.lines[new] = new, line
        return self.placed[op]

    def place(self) -> str:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_varnames[:1] == ("self",) and (path := self.paths.get(id(frame.f_locals.get("self")))):
                return path
        return ""

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before


def _views(name: str, args: Any, kwargs: Any, result: Any) -> Iterator[_Origin]:
    """Each part of a split is a slice."""
    if isinstance(result, Tensor):
        yield from [_Origin(name, args, kwargs, result)] * (result is not args[0])
        return
    dim, end = [*args[1 + (name != "unbind") :], *kwargs.values(), 0][0], 0
    for k, part in enumerate(result):
        if name == "unbind":
            yield _Origin("select", (args[0], dim, k), {}, part)
        else:
            yield _Origin("slice", (args[0], dim, end, end := end + part.shape[dim]), {}, part)


def _memory(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _stepped(first: float, step: float, numbers: Op) -> Op:
    return apply("add", apply("multiply", numbers, step), first)

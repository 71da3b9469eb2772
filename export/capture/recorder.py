"""Watches a module run, and keeps for each tensor that depends on the item its view of a value of the program."""

import sys
from collections.abc import Callable, Collection
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graphkiln.export.capture import aten, parts
from graphkiln.export.capture.views import Sizes, View
from graphkiln.runtime.program.operators import Op
from graphkiln.runtime.program.types import Declined, IllTyped

_WAYS_OUT = "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_"


class Recorder(TorchDispatchMode):
    """What does not raise spoils only what is made from it."""

    def __init__(self, module: nn.Module, sizes: Sizes, bulk: Collection[Tensor]) -> None:
        super().__init__()
        self.sizes, self.bulk = sizes, set(map(_memory, bulk))
        self.paths = {id(each): path for path, each in module.named_modules()}
        self.known: dict[int, tuple[Tensor, View | Declined, int]] = {}  # With the writes that its memory had had.
        self.writes: dict[int, list[Declined]] = {}  # To each memory, of what depends on the item.
        self.placed: dict[Op, Op] = {}
        self.paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and importing the compiler takes seconds.

    def bind(self, tensor: Tensor, found: View | Declined) -> None:
        self.known[id(tensor)] = tensor, found, len(self.writes.get(_memory(tensor), ()))

    def knows(self, x: Tensor) -> bool:
        """Whether it may depend on the item."""
        return id(x) in self.known or _memory(x) in self.writes

    def traced(self, x: Any) -> View | None:
        """None for a constant."""
        if not isinstance(x, Tensor) or not x.numel():
            return None
        _, found, seen = self.known.get(id(x), (x, None, 0))
        if seen < len(writes := self.writes.get(_memory(x), [])):
            raise writes[-1]
        if isinstance(found, Declined):
            raise found
        return found

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        in_place = name.endswith("_") and not name.endswith("__")
        rule = aten.RULES.get(name.removesuffix("_"))
        if "out" in kwargs or (name in ("max", "min") and function._overloadname == "other"):
            rule = None
        return self._record(name, rule, function, args, kwargs, args[0] if in_place else kwargs.get("out"))

    def part(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = function.__name__
        return self._record(name, parts.RULES[name], function, args, kwargs, None)

    def _record(self, name: str, rule: Any, function: Any, args: Any, kwargs: Any, written: Tensor | None) -> Any:
        if self.paused:
            return function(*args, **kwargs)
        with self._pause():
            given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            if not any(map(self.knows, given)):
                return function(*args, **kwargs)
            constant = written is not None and not self.knows(written)  # Until now, so the rule needs its old values.
            before = [x.clone() if constant and id(x) == id(written) else x for x in args]
            result = function(*args, **kwargs)
            place, results = self.place(), [x for x in tree_leaves(result) if isinstance(x, Tensor)]
            if not results:
                raise Declined("a branch or a number that depends on the item's values", place)
            found = self._raised(name, rule, place, result, given, before, kwargs)
            if written is not None:
                note = Declined(f"{name} on a tensor that is also read through another view", place)
                self.writes.setdefault(_memory(written), []).append(note)
            for k, tensor in enumerate(results if found is not None else ()):
                self.bind(tensor, found[k] if k < len(found) else Declined(f"result {k + 1} of {name}", place))
            return result

    def _raised(
        self, name: str, rule: Any, place: str, result: Any, given: list[Tensor], args: Any, kwargs: Any
    ) -> Any:
        count = len(tree_leaves(result))
        try:
            if rule is None:
                list(map(self.traced, given))  # An earlier cause comes first.
                raise IllTyped(f"the operator {name}")
            if not any(x.numel() for x in tree_leaves(result)):
                return None
            found = rule(aten.Call(result, self.sizes, self.traced, lambda x: _memory(x) in self.bulk), *args, **kwargs)
        except Declined as earlier:
            return [earlier] * count
        except IllTyped as error:
            return [Declined(str(error) if name in str(error) else f"{name} ({error})", place)] * count
        except TypeError:
            return [Declined(f"{name} with these arguments", place)] * count
        views = [found] if isinstance(found, View) else found
        return views and [replace(view, op=self._at(view.op, place)) for view in views]

    def _at(self, op: Op, place: str) -> Op:
        """The operators that a rule has added are of that submodule."""
        if op not in self.placed:
            self.placed[op] = new = op.reading(lambda x: self._at(x, place)).changed(place=place)
            self.placed[new] = new
        return self.placed[op]

    def place(self) -> str:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_varnames[:1] == ("self",) and (path := self.paths.get(id(frame.f_locals.get("self")))):
                return path
        return ""

    @contextmanager
    def _pause(self) -> Any:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False


class Guard(TorchFunctionMode):
    """Numbers can also leave PyTorch with no operation for the recorder to see."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _WAYS_OUT and not self.recorder.paused and self.recorder.knows(args[0]):
            raise Declined(f"{name} on a tensor that depends on the item", self.recorder.place())
        return function(*args, **(kwargs or {}))


def _memory(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()

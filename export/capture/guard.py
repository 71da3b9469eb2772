"""Catches what the recorder cannot see: a value that leaves PyTorch as a truth value, a number or an array."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphkiln.export.capture.recorder import ByValues, Recorder
from graphkiln.train.networks.checks import TRUTHS, Checks, Site, site

_WAYS_OUT = "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_"
_PRINTING = "__repr__", "__str__", "__format__"
_MOST_QUESTIONS = 10_000  # A loop may wait for another answer.


class Guard(TorchFunctionMode):
    """Takes each truth value from `answers`, and adds any new one there. `.item()` returns a tensor."""

    def __init__(self, recorder: Recorder, answers: Checks) -> None:
        super().__init__()
        self.recorder, self.answers = recorder, answers
        self.branches: dict[Site, ByValues] = {}  # The error for each, if it turns out to be no mere check.
        self.asked: list[Site] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, recorder, kwargs = getattr(function, "__name__", ""), self.recorder, kwargs or {}
        if name in ("__getitem__", "__setitem__") and not recorder.paused:
            return self._indexed(function, *args)
        watched = name in (*_WAYS_OUT, *_PRINTING, *TRUTHS, "item", "one_hot", "fill_diagonal_")
        if not watched or recorder.paused or not any(map(recorder.knows, args)):
            return function(*args, **kwargs)
        if name == "item":
            self.answers[site()] = None
            return args[0].reshape(()).clone()
        if name == "fill_diagonal_" and args[0].ndim == 2:  # These two would hide what they do.
            args[0].diagonal().fill_([*args, *kwargs.values()][1])
            return args[0]
        if name == "one_hot" and (classes := [*args, *kwargs.values(), -1][1]) > 0:
            return (args[0][..., None] == torch.arange(classes)).long()
        if name in ("fill_diagonal_", "one_hot"):
            return function(*args, **kwargs)
        if name in _WAYS_OUT:
            recorder.escape(f"{name} of a tensor")
        with recorder.pause():
            found = function(*args, **kwargs)
        return self._answer(found) if name in TRUTHS else found

    def _indexed(self, function: Any, x: Tensor, index: Any, *value: Any) -> Any:
        """PyTorch reads an index of no dimensions as a number. One of length 1 stays a tensor."""
        parts = index if type(index) is tuple else (index,)
        single = [k for k, i in enumerate(parts) if self.recorder.knows(i) and not i.ndim and i.dtype != torch.bool]
        if not single:
            return function(x, index, *value)
        found = function(x, tuple(i[None] if k in single else i for k, i in enumerate(parts)), *value)
        if value or any(isinstance(i, list) or (isinstance(i, Tensor) and i.ndim) for i in parts):
            return found
        before, among, after = (
            [i for i in some if i is None or i is ... or isinstance(i, slice)]
            for some in (parts[: single[0]], parts[single[0] : single[-1]], parts[single[-1] :])
        )
        return found.squeeze(0 if among else -1 - len(after) if ... in before else len(before))

    def _answer(self, found: bool) -> bool | None:
        self.asked.append(here := site())
        if here not in self.branches:
            what = "a branch that depends on the item's values"
            self.branches[here] = self.recorder.declined(
                what, "compute both sides, and choose with torch.where", ByValues
            )  # type: ignore[assignment]
        if len(self.asked) > _MOST_QUESTIONS:
            raise self.branches[here]
        return self.answers.setdefault(here, found)

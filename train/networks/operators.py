"""Marks the parts of a network that become one operator of its program, however PyTorch computes them."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
RECORDER = ContextVar[Any]("recorder", default=None)  # Set while export captures a network as a program.


def operator(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function as one operator. export/capture/parts.py must have a rule of the same name."""

    @wraps(function)
    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or not (recorder := RECORDER.get()):
            return function(*args, **kwargs)
        found: T = recorder.part(function, args, kwargs)
        return found

    return marked

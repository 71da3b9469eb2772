"""Handles the checks that a user's module makes on values, such as `assert torch.allclose(x, x.mT)`.

A bundle does not hold these checks. They would refuse random and invented items, so on those each is forced to pass.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

Site: TypeAlias = tuple[tuple[str, int, int], ...]  # The user's frames, innermost first: file, line and instruction.
# For each check, the truth value that passes it. None marks an `.item()` that feeds a check.
Checks: TypeAlias = dict[Site, bool | None]
TRUTHS = "__bool__", "is_nonzero", "allclose", "equal"
_FOLDERS = Path(torch.__file__).parent, *(Path(__file__).parents[2] / name for name in ("runtime", "train", "export"))
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)


def run_from_here(function: Any, args: Any, kwargs: Any) -> Any:
    """Call the module. This frame marks where the module's part of the stack begins."""
    return function(*args, **kwargs)


def site() -> Site:
    return tuple((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti) for frame in _frames() if is_users(frame))


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def line_of(frames: Site) -> str:
    """Name the innermost line outside the installed packages, or else the innermost of all."""
    for file, line, _ in sorted(frames, key=lambda frame: "-packages" in frame[0]):
        return f"line {line} of {Path(file).name}"
    return ""


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not run_from_here.__code__:
        yield frame
        frame = frame.f_back


class Passing(TorchFunctionMode):
    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self.checks = checks

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in (*TRUTHS, "item") and (here := site()) in self.checks:
            return args[0].reshape(()).clone() if name == "item" else self.checks[here]
        return function(*args, **kwargs or {})

"""Triton, which only `build` and `--emulate` need."""

import importlib
from typing import Any

from graphkiln.runtime.store.engines import CannotBuild

_REMEDY = "in the checkout, run pip install '.[triton]'"


def import_triton() -> Any:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise CannotBuild(f"triton cannot be imported ({error}); {_REMEDY}") from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise CannotBuild(f"it needs triton 3.6 or a later one, and this is {triton.__version__}; {_REMEDY}")
    return triton

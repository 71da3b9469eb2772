"""RDKit, which is imported when the first molecule arrives."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphkiln.runtime.errors import InputError


def rdkit(module: str) -> Any:
    return importlib.import_module(f"rdkit.{module}")


@contextmanager
def quietly() -> Iterator[None]:
    """RDKit's complaints become our error, and stay off the terminal."""
    try:
        with rdkit("rdBase").BlockLogs():
            yield
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"RDKit cannot use the molecule ({error}); correct or remove it") from None

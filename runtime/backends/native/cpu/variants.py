"""The kernels for one instruction set, and a program that is open on them."""

import ctypes
from dataclasses import dataclass
from itertools import count
from typing import Any

from graphkiln.runtime.backends.native.library import close_with, library
from graphkiln.runtime.program.document import dump_document


@dataclass
class Variant:
    name: str
    compiled: bool

    def has_matrix_unit(self) -> bool:
        """Whether AMX may be used. This asks the system for permission, so call it only for bf16 or int8."""
        return bool(library().gk_internal_has_matrix_unit(self.name.encode()))


def variants() -> list[Variant]:
    """The variants that this CPU can run, fastest first."""
    found, compiled = [], ctypes.c_bool()
    for k in count():
        if not (name := library().gk_internal_kernels(k, ctypes.byref(compiled))):
            break
        found.append(Variant(name.decode(), compiled.value))
    return found


def best_variant() -> Variant:
    return next(each for each in variants() if each.compiled)


class Runner:
    """A program that is open in the library. Threads may share it, and it runs without the GIL."""

    def __init__(self, variant: Variant, described: dict[str, Any], threads: int, *, matrix_unit: bool = False) -> None:
        self.handle, document = ctypes.c_void_p(), dump_document(described)
        settings = threads, matrix_unit, ctypes.byref(self.handle)
        library().gk_internal_open_program(variant.name.encode(), document, len(document), *settings)
        close_with(self, library().gk_internal_close_program, self.handle)
        self.batch = self.counts()[0]

    def counts(self) -> list[int]:
        """The best batch size, the work done so far, and the nanoseconds spent so far."""
        library().gk_internal_counts(self.handle, found := (ctypes.c_int64 * 3)())
        return list(found)

"""The compiled kernels. `setup.py` builds one library for each instruction set."""

import ctypes
from ctypes import c_int64, c_ulong, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any

from graphkiln.runtime.backends.cpu import cpu_flags
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.extensions import why_missing

_AVX2 = {"avx2", "fma"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_BF16 = _AVX512 | {"avx512_bf16", "avx512_vnni"}
# What each needs of the CPU, fastest first.
VARIANTS = {
    "amx": _BF16 | {"amx_tile", "amx_bf16", "amx_int8"},
    "avx512bf16": _BF16,
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": set(),
}


@cache
def usable_variants() -> dict[str, str]:
    """The file of each library that is installed and can run here."""
    specs = {name: find_spec(f"{__package__}._{name}") for name, needs in VARIANTS.items() if needs <= cpu_flags()}
    found = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    if not found:
        raise BackendUnavailable(
            f"it has no kernels, which need g++ or clang; {why_missing('backends/native/cpu/_portable')}"
        )
    return found


def missing_variant() -> str | None:
    """The one that would be faster on this CPU than any that is installed."""
    fastest = next(name for name, needs in VARIANTS.items() if needs <= cpu_flags())
    return None if find_spec(f"{__package__}._{fastest}") else fastest


def best_variant() -> str:
    return next(iter(usable_variants()))


def best_library() -> ctypes.CDLL:
    return open_library(usable_variants()[best_variant()])


@cache
def open_library(file: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(file)
    except OSError as error:
        raise BackendUnavailable(f"{error}; install graphkiln again on this machine") from None
    vars(library)["run_machine"] = ctypes.PyDLL(file).run_machine  # It is called with the GIL, and may raise.
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.vector_lanes, c_int64, []),
        (library.panel_width, c_int64, [c_int64]),
        (library.has_matrix_unit, c_int64, []),
        (library.open_machine, c_void_p, [c_void_p, c_int64, c_int64, c_int64, c_ulong, c_int64]),
        (library.close_machine, None, [c_void_p]),
        (library.multiply_adds, c_int64, [c_void_p]),
        (library.nanoseconds, c_int64, [c_void_p]),
        (library.run_machine, c_int64, [c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_int64]),
        (library.open_decoder, c_void_p, [c_void_p, c_int64]),
        (library.close_decoder, None, [c_void_p]),
        (library.run_decoder, c_int64, [c_void_p, c_void_p, c_void_p, c_void_p, c_int64]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library

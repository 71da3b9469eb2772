"""What this machine's CPU is."""

import hashlib
import os
import platform
from functools import cache
from pathlib import Path

_IMPORTED_BY = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTED_BY


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _cpuinfo() -> dict[str, str]:
    file = Path("/proc/cpuinfo")
    first = file.read_text().partition("\n\n")[0] if file.exists() else ""
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}


def cpu_flags() -> frozenset[str]:
    """The instruction set extensions; empty where the system does not list them."""
    return frozenset((_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split())


def has_bf16() -> bool:
    return bool(cpu_flags() & {"avx512_bf16", "amx_bf16", "bf16"})


def cpu_name() -> str:
    return _cpuinfo().get("model name") or platform.processor() or platform.machine()


def instruction_set() -> str:
    """What code compiled for this CPU is tied to."""
    features = " ".join(sorted(cpu_flags())) or platform.processor()
    return f"{platform.machine()} {hashlib.sha256(features.encode()).hexdigest()[:8]}"

"""Facts about this machine's CPU: its usable cores, its name and its instruction sets."""

import hashlib
import math
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

_IMPORTED_BY = os.getpid()
_ARITHMETIC = {"avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"}
_ARITHMETIC |= {"asimddp", "i8mm", "bf16"}


def is_forked() -> bool:
    return os.getpid() != _IMPORTED_BY


def usable_cores(root: Path = Path("/")) -> int:
    """The number of cores that this process may use. A container's CPU quota lowers it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(root)])


@cache
def _quotas(root: Path) -> list[int]:
    """The CPU quotas, in whole cores, of this process's control groups and their ancestors."""
    listing, found = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)  # Version 2 names no controllers.
        mount, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents) if mount in controllers.split(",") else ():
            with suppress(OSError, ValueError):  # The group is not mounted here, or its quota is "max".
                text = " ".join((root / "sys/fs/cgroup" / mount / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                found += [math.ceil(quota / period)] if quota > 0 else []
    return found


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


def cpu_kind() -> str:
    """The architecture and its vector instructions. CPUs that share these do their arithmetic alike."""
    return " ".join([platform.machine(), *sorted(cpu_flags() & _ARITHMETIC)])


def cpu_name() -> str:
    return _cpuinfo().get("model name") or platform.processor() or platform.machine()


def instruction_set() -> str:
    """The architecture and a hash of all CPU features. Code that is compiled for this CPU is tied to both."""
    features = " ".join(sorted(cpu_flags())) or platform.processor()
    return f"{platform.machine()} {hashlib.sha256(features.encode()).hexdigest()[:8]}"

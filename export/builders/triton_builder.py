"""Machine code for native-cuda's kernels, for any architecture and with no GPU. It holds no weights."""

import json
import re
from pathlib import Path
from typing import Any

from graphkiln.export.builders.base import Builder
from graphkiln.runtime.backends.native.cuda.backend import NativeCuda, kernels_version, open_program
from graphkiln.runtime.backends.native.cuda.device import INDEX
from graphkiln.runtime.backends.native.cuda.launches import Launch
from graphkiln.runtime.backends.native.cuda.library import import_triton
from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.progress import Report

# The most that one block may ask for, in KB.
SHARED_MEMORY = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class TritonBuilder(Builder):
    without_a_gpu = ". To compile for another machine, name its GPU, as in --arch sm_90"

    @classmethod
    def identify_elsewhere(cls, backend: str, arch: str | None) -> tuple[str, str] | None:
        if arch is None:
            return None
        number = re.sub(r"^sm[_ -]?|\.", "", arch.strip().lower())
        if number not in map(str, SHARED_MEMORY):
            raise InputError(f"unknown --arch {arch!r}; choose from {', '.join(f'sm_{n}' for n in SHARED_MEMORY)}")
        return kernels_version(), f"sm_{number}"

    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        arch = int(self.key.device.removeprefix("sm_"))
        if arch not in SHARED_MEMORY:
            raise BackendUnavailable(f"it has no kernels for {self.key.device}; use --backend tensorrt")
        NativeCuda.check_precision(self.key.precision)
        program, capacities = open_program(self.bundle, self.key.precision)
        plans = [program.plan(capacity) for capacity in capacities]
        launches, index = {launch.binary: launch for plan in plans for launch in plan.launches}, {}
        for k, (name, launch) in enumerate(launches.items()):
            report(f"compiling for {self.key.device}", k, len(launches))
            compiled = compile_kernel(launch, arch)
            if (shared := compiled.metadata.shared) > 1024 * SHARED_MEMORY[arch]:
                raise BackendUnavailable(
                    f"the kernel {launch.kernel} needs {shared / 1024:.0f} KB of shared memory, and "
                    f"{self.key.device} has {SHARED_MEMORY[arch]} KB; use another backend"
                )
            (folder / f"{name}.cubin").write_bytes(compiled.asm["cubin"])
            parameters = len(set(re.findall(rf"{launch.kernel}_param_\d+", compiled.asm["ptx"])))
            index[name] = {"shared": shared, "parameters": parameters, "chained": _chained(arch)}
        (folder / INDEX).write_text(json.dumps(index, indent=1))
        first = next(iter(self.bundle.codec.forms))
        return {bucket.name: len(plans[0].launches) for bucket in self.bundle.manifest.buckets if bucket.form == first}


def compile_kernel(launch: Launch, arch: int) -> Any:
    triton = import_triton()
    from graphkiln.runtime.backends.native.cuda import kernels

    constants = launch.constants | {"CHAINED": _chained(arch)}
    types = {name: f"*{p.dtype}" for name, p in launch.pointers.items()} | dict.fromkeys(constants, "constexpr")
    kernel = getattr(kernels, launch.kernel)
    aligned = {(k,): [["tt.divisibility", 16]] for k in range(len(launch.pointers))}
    source = triton.compiler.ASTSource(kernel, {name: types[name] for name in kernel.arg_names}, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", arch, 32)
    return triton.compile(
        source, target, {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}
    )


def _chained(arch: int) -> bool:
    return arch >= 90

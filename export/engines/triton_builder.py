"""Machine code for native-cuda's kernels, for any architecture and with no GPU. It holds no weights."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.export.engines.base import Builder, Trial
from graphkiln.export.engines.tile_trials import best_tiling
from graphkiln.runtime.backends.cuda.driver import Driver
from graphkiln.runtime.backends.cuda.presence import gpu_problem, is_stand_in
from graphkiln.runtime.backends.native.cuda.backend import NativeCuda, kernels_version, open_program
from graphkiln.runtime.backends.native.cuda.device import INDEX, Binary, Index
from graphkiln.runtime.backends.native.cuda.launch import Launch
from graphkiln.runtime.backends.native.cuda.launches import Tile
from graphkiln.runtime.backends.native.cuda.library import import_triton
from graphkiln.runtime.backends.native.cuda.packing import Capacity
from graphkiln.runtime.backends.native.cuda.reads import Read, Term
from graphkiln.runtime.backends.native.cuda.tiles import Tiling, default_tiling
from graphkiln.runtime.backends.static import GpuBackend
from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.progress import Report, silent
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.atomic import publish
from graphkiln.runtime.store.bundle import Bucket

# The most shared memory that one block may ask for, in KB.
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

    @classmethod
    def require_tuning(cls, backend: str) -> None:
        if problem := "this driver is the stand-in" if is_stand_in() else gpu_problem():
            raise BackendUnavailable(f"--tune needs the GPU itself, and {problem}")

    def tune(self, root: Path, report: Report) -> list[Trial]:
        self._arch()
        import_triton()
        (driver := Driver()).retain()  # Or each trial would make a new context.
        try:
            tiling, trials = best_tiling(self.bundle, self.key.precision, self._compile, report)
        finally:
            driver.release()
        if trials:
            with publish(self._tuned(root), force=True, folder=False) as draft:
                draft.write_text(json.dumps(dataclasses.asdict(tiling), indent=1))
        return trials

    def build(self, folder: Path, root: Path, report: Report) -> dict[str, int]:
        self._arch()
        tiling = self._tiling(root)
        capacities = (program := open_program(self.bundle, self.key.precision, tiling)).capacities
        launches = (launch for capacity in capacities for launch in program.plan(capacity).launches)
        index = Index(tiling, self._compile(folder, launches, report))
        (folder / INDEX).write_text(json.dumps(dataclasses.asdict(index), indent=1))

        def launches_of(bucket: Bucket) -> int:
            rows = min(bucket.batch * bucket.dims.get("nodes", 0) ** 2, capacities[-1].rows)
            return len(program.plan(Capacity.holding(bucket.batch, rows, 0)).launches)

        return {bucket.name: launches_of(bucket) for bucket in GpuBackend.served(self.bundle)}

    def _compile(self, folder: Path, launches: Iterable[Launch], report: Report = silent) -> dict[str, Binary]:
        arch, binaries, distinct = self._arch(), {}, {launch.binary: launch for launch in launches}
        for k, (name, launch) in enumerate(distinct.items()):
            report(f"compiling for {self.key.device}", k, len(distinct))
            compiled = compile_kernel(launch, arch)
            if (shared := compiled.metadata.shared) > 1024 * SHARED_MEMORY[arch]:
                raise BackendUnavailable(
                    f"the kernel {launch.kernel} needs {shared / 1024:.0f} KB of shared memory, and "
                    f"{self.key.device} has {SHARED_MEMORY[arch]} KB; use another backend"
                )
            (folder / f"{name}.cubin").write_bytes(compiled.asm["cubin"])
            parameters = len(set(re.findall(rf"{launch.kernel}_param_\d+", compiled.asm["ptx"])))
            binaries[name] = Binary(shared, parameters, chained=arch >= 90)
        return binaries

    def _arch(self) -> int:
        """The GPU architecture's number. Raises if we have no kernels for it in this precision."""
        if (arch := int(self.key.device.removeprefix("sm_"))) not in SHARED_MEMORY:
            raise BackendUnavailable(f"it has no kernels for {self.key.device}; use --backend tensorrt")
        NativeCuda.check_precision(self.key.precision)
        return arch

    def _tiling(self, root: Path) -> Tiling:
        try:
            return parse(Tiling, json.loads((file := self._tuned(root)).read_bytes()))
        except (BackendUnavailable, FileNotFoundError):  # There is no such GPU here, or nothing was tuned on it.
            return default_tiling(self.key.precision)
        except (InputError, ValueError):
            raise InputError(f"the tuned tiles in {file} are damaged; delete it, or build with --tune") from None

    def _tuned(self, root: Path) -> Path:
        """The best tiles depend on the model of GPU, and not only on its architecture."""
        return dataclasses.replace(self.key, device=f"{self.key.device}-tiles-on-{Driver().describe()}").folder(root)


def compile_kernel(launch: Launch, arch: int) -> Any:
    triton = import_triton()
    from graphkiln.runtime.backends.native.cuda import kernels

    def wrapped(value: Any) -> Any:
        """A part of a constant can be passed on to a function only if it is marked as a constant too."""
        if isinstance(value, list):
            return list(map(wrapped, value))
        if not isinstance(value, Read | Term | Tile):
            return value
        parts = {name: x for name, x in vars(value).items() if name != "kinds" and isinstance(x, Read | list | str)}
        return dataclasses.replace(value, **{name: triton.language.constexpr(wrapped(x)) for name, x in parts.items()})

    kernel = getattr(kernels, launch.kernel)
    given = {name: wrapped(value) for name, value in launch.constants.items()} | {"ARCH": arch}
    types: dict[str, Any] = launch.moved(lambda pointer: f"*{pointer.dtype}").pointers
    paths = [(k, *inner) for k, x in enumerate(types.values()) for inner in np.ndindex(np.shape(x))]
    aligned = {path: [["tt.divisibility", 16]] for path in paths}
    types |= {"numbers": ("fp32",) * len(launch.numbers)} | dict.fromkeys(given, "constexpr")
    source = triton.compiler.ASTSource(kernel, {name: types[name] for name in kernel.arg_names}, given, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", arch, 32)
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + 10_000)  # Triton's compiler takes a hundred frames for each level of a Read.
    try:
        return triton.compile(source, target, options)
    finally:
        sys.setrecursionlimit(usual)

"""graphkiln's own kernels on the CPU. They run the bundle's program at each item's own size, with no build."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.cpu import cpu_name, usable_cores
from graphkiln.runtime.backends.native.cpu.decoder import Decoder
from graphkiln.runtime.backends.native.cpu.machine import Machine
from graphkiln.runtime.backends.native.cpu.variants import best_variant
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.runtime.tasks.tensors import Tensors

_HAS_INSTRUCTIONS = {"bf16": ("amx", "avx512bf16"), "int8": ("amx", "avx512bf16", "avx512", "avx2")}


@dataclass(frozen=True, slots=True)
class _Opened:
    machine: Machine | Decoder
    compiled: Callable[[list[Any], np.ndarray, int], bool | None] | None


class NativeCpu(Backend):
    name = "native-cpu"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, engines: Path | None = None) -> None:
        super().__init__(bundle, precision, threads, engines)
        self.warmup()  # A network that has no program is declined here.

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return f"{best_variant().name} kernels", cpu_name()

    @classmethod
    def check_precision(cls, precision: str) -> str | None:
        if precision == "fp16":
            raise BackendUnavailable("it has no kernels for fp16; on a CPU, use bf16 or int8")
        if precision != "fp32" and best_variant().name not in _HAS_INSTRUCTIONS[precision]:
            return f"native-cpu only emulates {precision} on this CPU, which is slower than fp32"
        if precision == "bf16" and best_variant().name == "amx" and not best_variant().has_matrix_unit():
            return "the system refuses the use of this CPU's matrix unit (AMX), without which bf16 is slower than fp32"
        return None

    @property
    def machine(self) -> Machine | Decoder:
        return self.opened(None, self._open).machine

    @property
    def network_seconds(self) -> float:  # type: ignore[override]
        return self.machine.seconds

    def warmup(self) -> None:
        self.opened(None, self._open)

    def answer_compiled(self, items: list[Any]) -> np.ndarray | None:
        opened = self._opened.get(None) or self.opened(None, self._open)
        if (run := opened.compiled) is None or self.host_path is None:
            return opened.machine.answer(items) if isinstance(opened.machine, Decoder) else None
        answers, batch = np.empty((len(items), self.host_path.outputs)), opened.machine.batch
        for start in range(0, len(items), batch):
            if not run(items[start : start + batch], answers, start):
                return None
        return answers

    def run_encoded(self, items: Sequence[Tensors]) -> list[np.ndarray]:
        if isinstance(machine := self.machine, Decoder):
            return machine.run_encoded(items)
        batches = (items[start : start + machine.batch] for start in range(0, len(items), machine.batch))
        feeds = ([self.codec.for_a_program(item, machine.wanted) for item in batch] for batch in batches)
        return [output for batch in feeds for output in machine(batch)]

    def _open(self) -> _Opened:
        program, variant, threads = self.bundle.program(), best_variant(), self.threads or usable_cores()
        if rounds := Rounds.of(program, self.codec):
            return _Opened(Decoder(variant, rounds, threads), None)
        machine = Machine(variant, program, self.codec.program_inputs, self.codec.output, self.precision, threads)
        return _Opened(machine, partial(self.host_path.on_cpu, machine.address) if self.host_path else None)

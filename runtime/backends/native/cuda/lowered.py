"""A program on the GPU kernels: its weights, which serve every capacity and tile, and how its items are packed."""

from collections.abc import Sequence

import numpy as np

from graphkiln.runtime.backends.native.cuda.launch import Weights
from graphkiln.runtime.backends.native.cuda.packing import Capacity, Packing, starts_of
from graphkiln.runtime.backends.native.cuda.plan import Plan, groups
from graphkiln.runtime.backends.native.cuda.tiles import Tiling
from graphkiln.runtime.errors import BackendUnavailable
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.interpreter import interpret
from graphkiln.runtime.program.passes.expand import expand_attention
from graphkiln.runtime.program.passes.join import join_inputs, join_layers, join_pools
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.types import rows_of
from graphkiln.runtime.tasks.encoder import Encoder
from graphkiln.runtime.tasks.tensors import Dims, Tensors, dims_of

# A run of this many rows fills the GPU several times over. More would only take memory.
BATCH_ROWS = 32768


class Lowered:
    """`capacities` lists all sizes that it may run at, the largest last. `outputs` is the largest's output size."""

    def __init__(self, program: Program, codec: Encoder, largest: Dims, precision: str, tiling: Tiling) -> None:
        self.codec, self.precision, self.tiling = codec, precision, tiling
        self.program = join_inputs(
            join_pools(join_layers(expand_attention(Program(program.output)), 16)), lambda layer: layer.bulk
        )
        self.wanted = {op.tensor for op in program.ops if isinstance(op, o.Input)}
        self.packing, self.weights = Packing([()], {}), Weights()
        self.plan(Capacity.holding(2, BATCH_ROWS, 0))  # This finds the slots, whose number later plans need.

        full = {
            name: np.full(spec.shape(largest), spec.dtype == "float32", spec.dtype)
            for name, spec in next(iter(codec.forms.values())).items()
        }
        sizes = self._fed(full)[1]
        rows, words = self.packing.needs(sizes)
        if max(rows_of(op.axes, sizes) * op.width for op in self.program.ops) >= 2**31:
            raise BackendUnavailable("its largest items are too large; export it again with a smaller --max-nodes")
        alone = Capacity.holding(1, max(rows), self.packing.header + words)
        powers = [1 << bits for bits in range(max(alone.rows, BATCH_ROWS).bit_length())]
        found = (Capacity.holding(items, n, 0) for n in powers for items in (1, 2) if items > 1 or n <= alone.rows)
        self.capacities = list(dict.fromkeys(found))
        self.outputs = starts_of(program, self.capacities[-1])[-1]
        for capacity in (self.capacities[0], self.capacities[-1]):
            self.plan(capacity)

    def plan(self, capacity: Capacity) -> Plan:
        return Plan(self, capacity)

    def prepare(self, items: Sequence[Tensors]) -> list[tuple[Tensors, Dims]]:
        return list(map(self._fed, items))

    def pack(self, items: Sequence[tuple[Tensors, Dims]], buffer: np.ndarray) -> tuple[int, int, int]:
        return self.packing.pack(items, BATCH_ROWS, buffer)

    def unpack(self, items: Sequence[tuple[Tensors, Dims]], output: np.ndarray, capacity: Capacity) -> list[np.ndarray]:
        parts = []
        for op, start in zip(self.program.results, starts_of(self.program, capacity), strict=False):
            ends = np.cumsum([rows_of(op.axes, sizes) * op.width for _, sizes in items])
            parts.append(np.split(output[start : start + ends[-1]], ends[:-1]))
        each = zip(items, *parts, strict=True)
        return [np.concatenate(own).reshape(self.codec.output.shape(sizes)) for (_, sizes), *own in each]

    def _fed(self, item: Tensors) -> tuple[Tensors, Dims]:
        fed = dict(self.codec.for_a_program(item, self.wanted))
        sizes = dims_of({name: spec for name, spec in self.codec.program_inputs.items() if name in fed}, fed)
        for index, name in self.packing.grouped.items():
            rows = fed[index.tensor] if isinstance(index, o.Input) else interpret(Program(index), fed, sizes)[index]
            fed[f"spans of {name}"], fed[f"members of {name}"] = groups(rows, rows_of(index.type.indexes or (), sizes))
        return fed, sizes

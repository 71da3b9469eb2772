"""Records the origin of each array in a bundle: the steps that made it from the checkpoint's weights.

`verify` takes those steps again, and compares the result bit for bit.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.export.onnx.int8 import Quantised
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.program import operators as o
from graphkiln.runtime.program.iterations import Iteration
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.steps import Notes, derived, digest
from graphkiln.runtime.program.types import explain_place
from graphkiln.runtime.store.bundle import CHECKPOINT, ORIGINS
from graphkiln.runtime.store.manifest import NAME, CheckpointManifest, read_manifest
from graphkiln.runtime.store.origins import SOURCE, Held, Origin, Origins, Reader, named_arrays

_FEW_NUMBERS = 4096  # A factor or a shift that is no weight is written out, up to so many.


def write_origins(bundle: Path, notes: Notes, files: Mapping[str, Program | None]) -> None:
    """`files` maps each ONNX file to the program that it was written from, if any."""
    ledger = Ledger(bundle, notes)
    for program in filter(None, dict.fromkeys(files.values())):
        ledger.require_explained(program)
    ledger.add_onnx({name: (bundle / name, program) for name, program in files.items()})
    (bundle / ORIGINS).write_text(ledger.text())


class Ledger:
    """It starts with the checkpoint, the encoding and the programs. What no steps give is recorded by its hash."""

    def __init__(self, bundle: Path, notes: Notes) -> None:
        self.notes, self.read = notes, Reader()
        self.origins, self.files = list[Origin](), dict[str, Held]()
        self._numbers, self._made, self._digests = dict[str, int](), dict[str, int | None](), dict[int, Any]()
        self._weights, structure = self.read(bundle / SOURCE)
        self._checkpoint = {self._digest(x): name for name, x in reversed(self._weights.items())}
        self._names = dict(self._checkpoint)
        self._stock = not read_manifest(bundle / CHECKPOINT, "checkpoint", CheckpointManifest, check=False)[0].module
        notes.given |= self._names.keys()
        self.files[SOURCE] = Held({name: self._hashed(x) for name, x in self._weights.items()}, structure)
        for file in (bundle / NAME, *sorted(bundle.glob("program/*"))):
            self._add(file.relative_to(bundle).as_posix(), file)
        self._learnt = {key for key, k in self._made.items() if k is not None} | self._checkpoint.keys()
        for name, x in named_arrays(bundle, self.read).items():  # The ONNX files are held to the program's constants.
            if x.dtype.kind == "f" and x.any() and self._origin(x) is None:
                self._names[self._digest(x)] = name
        self._made.clear()

    def _add(self, name: str, file: Path) -> None:
        arrays, structure = self.read(file)
        if name.startswith("program/") and file.suffix == ".json":  # It reads in place the weights that it names.
            text = file.read_text()
            arrays = {key: x for key, x in self._weights.items() if json.dumps(key) in text}
        held = {key: self._hashed(x) if (k := self._origin(x)) is None else k for key, x in arrays.items()}
        self.files[name] = Held(held, structure)

    def add_onnx(self, files: Mapping[str, tuple[Path, Program | None]]) -> None:
        """PyTorch's exporter notes no steps. It keeps a weight as it is or transposes it, and may round it."""
        if any(program is None for _, program in files.values()):
            for x, to in product(self._weights.values(), ("float32", "float16", "bfloat16")):
                if x.dtype.kind == "f":
                    derived("round", x, to=to), derived("round", x.T, to=to)
        for name, (file, program) in files.items():
            self._add(name, file)
            if program:
                self._require_in(file, program)
            elif self._stock:
                self._require_no_near_miss(name, file)

    def require_explained(self, program: Program) -> None:
        """The program's arrays must come from the checkpoint, or a damaged weight could pass as a computed one."""
        for name, array in self._arrays_of(program, every_constant=True):
            if not self.notes.explains(array):
                raise CheckFailed(f"the program has {name} that the checkpoint does not give, so nothing was written")

    def _require_in(self, file: Path, program: Program) -> None:
        """The program's weights must be in the file. Otherwise a damaged weight could pass as a constant."""
        waiting = list(reached := set(map(self._digest, self.read(file).arrays.values())))
        while waiting:
            reached |= (new := self.notes.read[waiting.pop()] - reached)
            waiting += new
        if lost := [name for name, array in self._arrays_of(program) if self._digest(array) not in reached]:
            raise CheckFailed(f"an ONNX file has spoilt {' or '.join(lost[:8])}, so nothing was written")

    def _require_no_near_miss(self, name: str, file: Path) -> None:
        """PyTorch's exporter may fold a weight of ours into other numbers, but never changes just a few of them."""
        for key, found in self.read(file).arrays.items():
            if self.origins[self.files[name].arrays[key]].step != "hash" or found.dtype.kind in "iub":
                continue
            for weight, x in ((weight, x) for weight, x in self._weights.items() if x.size == found.size):
                for wanted in (each.astype(found.dtype).ravel() for each in (x, x.T)):
                    if len(np.unique(wanted[wanted == found.ravel()])) > 2 and (wanted == found.ravel()).mean() > 0.5:
                        raise CheckFailed(f"an ONNX file has spoilt the weight {weight}, so nothing was written")

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(Origins(tuple(self.origins), self.files)), separators=(",", ":"))

    def _arrays_of(self, program: Program, *, every_constant: bool = False) -> Iterator[tuple[str, np.ndarray]]:
        for op in program.ops:
            arrays: dict[str, np.ndarray] = {}
            if isinstance(op, Iteration):
                arrays = dict(zip(op.WEIGHTS, op.weights, strict=True))
            elif isinstance(op, o.Linear | o.LayerNorm) and not isinstance(op, Quantised):
                arrays = {"weight": op.weight, "bias": op.bias}
            elif isinstance(op, o.Constant) and (every_constant or self._is_a_table(op.values)):
                arrays = {"constant": op.values}
            for part, x in ((part, x) for part, x in arrays.items() if x.any()):
                name = self._checkpoint.get(self._digest(x))
                yield f"the weight {name}" if name else f"a {part} of {explain_place(op.place)}", x

    def _is_a_table(self, array: np.ndarray) -> bool:
        """Whether it holds several learnt numbers. The writer may inline a single number, and leave out a mask."""
        return array.dtype.kind == "f" and bool((array != array.flat[0]).any()) and self._digest(array) in self._learnt

    def _origin(self, array: np.ndarray) -> int | None:
        """None if no weight has a part in it."""
        if (key := self._digest(array)) not in self._made:
            self._made[key] = None
            if name := self._names.get(key):
                self._made[key] = self._number(Origin("weight", {"name": name}))
            elif (step := self.notes.first.get(key)) and step.name:
                found = [(x, self._origin(x)) for x in step.operands]
                if any(k is not None for _, k in found) and all(
                    k is not None or x.size <= _FEW_NUMBERS for x, k in found
                ):
                    operands = tuple(self._values(x) if k is None else k for x, k in found)
                    shapes = tuple(x.shape for x in step.operands)
                    self._made[key] = self._number(Origin(step.name, step.settings, operands, shapes))
        return self._made[key]

    def _values(self, array: np.ndarray) -> int:
        numbers = [repr(float(x)) for x in array.flat]  # JSON has no infinity.
        return self._number(Origin("values", {"type": array.dtype.name, "numbers": numbers}))

    def _hashed(self, array: np.ndarray) -> int:
        return self._number(Origin("hash", {"digest": self._digest(array)}))

    def _number(self, origin: Origin) -> int:
        if (key := repr(origin)) not in self._numbers:
            self._numbers[key] = len(self.origins)
            self.origins.append(origin)
        return self._numbers[key]

    def _digest(self, array: np.ndarray) -> str:
        """The array's hash, cached by its id. The array is kept alive, so that the id is not reused."""
        if id(array) not in self._digests:
            self._digests[id(array)] = digest(array), array
        return str(self._digests[id(array)][0])

"""The exact check. Each array that a backend reads is computed again from the checkpoint, and compared bit for bit.

No input takes part, so it covers even the units that never fire. It needs no PyTorch. It does not see how a native
backend lays the weights out in memory: only the tests on cases cover that.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from graphkiln.runtime.backends import reads_onnx
from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.errors import InputError, first_few, located
from graphkiln.runtime.parity.failure import Failure
from graphkiln.runtime.program.program import in_order
from graphkiln.runtime.program.steps import derived, digest
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.bundle import ORIGINS, PROGRAM, PROGRAM_ARRAYS, Bundle
from graphkiln.runtime.store.manifest import NAME
from graphkiln.runtime.store.origins import SINGLE_FILE, SOURCE, Contents, Held, Origin, Origins, Reader, named_arrays


@dataclass(frozen=True)
class WeightCheck:
    """The result of the exact check. `recomputed` counts the checkpoint's weights that were compared bit for bit.

    `hashed` names the others. They reach the backend through int8's fit or PyTorch's arithmetic, or not at all. The
    arrays made from them are only compared with their hashes from the export, as constants are.
    """

    recomputed: int
    hashed: tuple[str, ...]
    failures: tuple[Failure, ...] = field(repr=False)

    def __str__(self) -> str:
        if self.failures:
            return "the files are not what the checkpoint gives"
        more = f"; held to a hash, and not computed again: {first_few(self.hashed, 3)}" * bool(self.hashed)
        return (
            f"{self.recomputed} of {self.recomputed + len(self.hashed)} weights are the checkpoint's, bit for bit{more}"
        )


def weights_of(backend: Backend) -> WeightCheck | None:
    """An engine hides its weights, so the files that it was built from are checked in its place."""
    if backend.file:
        with located(backend.file):
            return _check_files(_parsed(backend.origins), backend.bundle, {SINGLE_FILE: backend.file})
    return check_weights(backend.bundle, backend.precision if reads_onnx(backend.name) else None)


def check_weights(bundle: Bundle, onnx: str | None) -> WeightCheck | None:
    """Check the ONNX files of the precision `onnx`, or else the program. None for a bundle that has no origins."""
    if not (origins := _read_origins(bundle)):
        return None
    files = {file.relative_to(bundle.path).as_posix(): file for file in sorted(bundle.stamps)}
    own = {name: file for name, file in files.items() if (onnx in name if onnx else name in (PROGRAM, PROGRAM_ARRAYS))}
    return _check_files(origins, bundle, own)


def recompute_all(bundle: Bundle) -> None:
    if stored := _read_origins(bundle):
        value = _evaluator(stored.origins, named_arrays(bundle.path, Reader()))
        for k in (k for k, origin in enumerate(stored.origins) if origin.operands):
            value(k)


def _read_origins(bundle: Bundle) -> Origins | None:
    if (file := bundle.path / ORIGINS) not in bundle.stamps:
        return None
    with located(file):
        return _parsed(file.read_bytes())


def _parsed(text: str | bytes) -> Origins:
    try:
        return parse(Origins, json.loads(text))
    except ValueError as error:
        raise InputError(f"it is not valid JSON ({error}); export it again") from None


def _check_files(origins: Origins, bundle: Bundle, files: Mapping[str, Path]) -> WeightCheck:
    """`files` is keyed by the names that the origins use. The checkpoint and the encoding are always checked too."""
    read, paths = Reader(), {SOURCE: bundle.path / SOURCE, NAME: bundle.path / NAME, **files}
    check = _Check(origins.origins, named_arrays(bundle.path, read))
    if SINGLE_FILE in files and (other := [*check.file(SOURCE, origins.files[SOURCE], read(paths[SOURCE]))]):
        which = f", such as {other[-1].weight}" * bool(other[-1].weight)
        return WeightCheck(
            0, (), (Failure(f"the file is from other weights than the bundle's{which}", weight=other[-1].weight),)
        )
    try:
        found = [each for name, file in paths.items() for each in check.file(name, origins.files[name], read(file))]
        reached = check.weights_of(k for name in files for k in origins.files[name].arrays.values())
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"its arrays' origins do not fit {bundle.path} ({error!r}); export it again") from None
    finally:
        bundle.require_unchanged()
    weights = {name: x for name, x in read(paths[SOURCE]).arrays.items() if x.dtype.kind == "f"}
    known = {digest(weights[name]) for name in reached if name in weights}  # Equal weights are one.
    hashed = tuple(name for name, x in weights.items() if name not in reached and x.any() and digest(x) not in known)
    return WeightCheck(len(weights) - len(hashed), hashed, tuple(found))


class _Check:
    def __init__(self, origins: Sequence[Origin], named: Mapping[str, np.ndarray]) -> None:
        self.origins, self.expected = origins, _evaluator(origins, named)
        self.named, self.seen = named, set[tuple[int, int]]()

    def file(self, name: str, held: Held, contents: Contents) -> Iterator[Failure]:
        if contents.structure != held.structure:
            what = "the encoding or the scaling in" if name == NAME else "the structure of"
            yield Failure(f"{what} {name} is not what export checked")
        for key, array in contents.arrays.items():
            if (k := held.arrays.get(key)) is not None and (k, id(array)) not in self.seen:
                self.seen.add((k, id(array)))
                yield from self._array(f"{key} in {name}", key, k, array)

    def weights_of(self, roots: Iterable[int]) -> list[str]:
        each = map(self.origins.__getitem__, in_order(roots, lambda k: self.origins[k].operands))
        return [origin.settings["name"] for origin in each if origin.step == "weight"]

    def _array(self, place: str, key: str, k: int, array: np.ndarray) -> Iterator[Failure]:
        if self.origins[k].step == "hash":
            if digest(array) != self.origins[k].settings["digest"]:
                yield Failure(f"{place} is not the array that was exported", weight=key)
            return
        wanted, weights = self.expected(k).ravel(), self.weights_of([k])
        if (wanted.dtype, wanted.size) != (array.dtype, array.size):
            yield Failure(f"{place} has another size or type than the weight {weights[0]} gives", weight=weights[0])
        elif (wrong := np.flatnonzero(_differ(array.ravel(), wanted))).size:
            first = wrong[0]
            weight, *more = [name for name in weights if self._comes_from(name, k, first)] or weights
            folded = f", folded with {', '.join(more)}," * bool(more)
            yield Failure(
                f"the weight {weight}{folded} is wrong in {wrong.size:,} of the {array.size:,} numbers of {place}: "
                f"the first is {float(array.flat[first]):.9g}, and the checkpoint gives {float(wanted[first]):.9g}",
                weight=weight,
            )

    def _comes_from(self, name: str, k: int, position: int) -> bool:
        """Whether the weight `name` affects that position of array k, which may be several weights joined."""
        marked = _evaluator(self.origins, {**self.named, name: np.full_like(self.named[name], np.nan)})
        return bool(np.isnan(marked(k).flat[position]))


def _evaluator(origins: Sequence[Origin], named: Mapping[str, np.ndarray]) -> Callable[[int], np.ndarray]:
    @cache
    def value(k: int) -> np.ndarray:
        origin = origins[k]
        if origin.step == "weight":
            return named[origin.settings["name"]]
        if origin.step == "values":
            return np.array(origin.settings["numbers"], float).astype(origin.settings["type"])
        operands = (value(j).reshape(shape) for j, shape in zip(origin.operands, origin.shapes, strict=True))
        return derived(origin.step, *operands, **origin.settings)

    return value


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where the arrays differ. All NaNs count as equal, since machines give different ones."""
    return np.asarray((a != b) & ((a == a) | (b == b)))

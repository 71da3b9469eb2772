"""The bundle format: a manifest, the checkpoint, its program, ONNX files that share their weights, and golden cases.

docs/formats.md lists the main files. A bundle may also hold these:

- onnx/taps.pb: see `taps`.
- onnx/blocks.json: fingerprints that locate a failure. See parity/fingerprints.py.
- onnx/any-shape-PRECISION.onnx: see `any_shape_name`.
- program/onnx-PRECISION.json and .safetensors: a module's program with its int8 fit, or with operators that only ONNX
  has. `graphkiln onnx` works from it.
- .verdicts.json: the failures since export. See notes.py. The manifest does not list it.

A bucket's file, onnx/PRECISION-BUCKET.onnx, has only standard operators and constant shapes. Its inputs are those of
the codec's `forms`, padded with zeros, with the batch dimension first. Its one output is `output`.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from graphkiln.runtime.errors import BackendUnavailable, InputError, located
from graphkiln.runtime.program.operators import Op
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.stored import dump_program, load_program
from graphkiln.runtime.schema import unknown
from graphkiln.runtime.store.golden import Case, read_cases
from graphkiln.runtime.store.manifest import NAME, WEIGHTS, CheckpointManifest, read_manifest, sha256
from graphkiln.runtime.store.migration import migrated
from graphkiln.runtime.store.verdicts import EMULATION, Verdict, checker_of_files
from graphkiln.runtime.tasks.codec import Codec, load_codec
from graphkiln.runtime.tasks.tensors import Dims, cover

CHECKPOINT = "checkpoint"
GOLDEN = "golden.jsonl.gz"
ORIGINS = "origins.json"
PROGRAM, PROGRAM_ARRAYS = "program/operators.json", "program/arrays.safetensors"
TAPS = "onnx/taps.pb"
SHARED_WEIGHTS = "onnx/weights.bin"
OUTPUT = "output"
PRECISIONS = ("fp32", "fp16", "bf16", "int8")

Stamp: TypeAlias = tuple[int, int, int] | None


@dataclass(frozen=True)
class Bucket:
    """One static shape of the network: a batch size, and a size for each named dimension.

    `form` is the encoding that it takes, such as "dense" or "colour" for graphs.
    """

    form: str
    batch: int
    dims: dict[str, int]
    cost: float = field(compare=False)  # Per item, in floating-point operations or their equivalent in time.

    @property
    def name(self) -> str:
        return "-".join([self.form, f"b{self.batch}", *(f"{axis}_{n}" for axis, n in self.dims.items())])

    def holds(self, dims: Dims) -> bool:
        return all(size <= self.dims[axis] for axis, size in dims.items())

    def __hash__(self) -> int:
        return hash((self.form, self.batch, *self.dims.values()))


@dataclass(frozen=True)
class BundleManifest:
    codec: dict[str, Any]  # The task's `name`, and all that its encoder needs.
    precisions: tuple[str, ...]  # The first is the default.
    buckets: tuple[Bucket, ...]
    blocks: tuple[str, ...]  # The names of the blocks' outputs in every ONNX file, in order.
    budget: float  # The share by which a lower precision may raise the task's error.
    spread: tuple[float, ...]  # Each output column's spread on real items, which is the unit of errors.
    verdicts: tuple[Verdict, ...] = ()  # What `export` found, for each backend and precision.
    declined: str = ""  # Why the network could not be turned into a program, if so.
    smallest: dict[str, int] = field(default_factory=dict)  # For a user's module: the smallest sizes that it takes.
    submodules: tuple[str, ...] = ()  # For a user's module: the submodule that gives each block.
    untested: str = ""  # Why `export` could not check the structure with redrawn weights, if so.


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: BundleManifest
    codec: Codec
    digest: str  # A hash of all the files. Engines record it, to show which bundle they were built from.
    stamps: dict[Path, Stamp]  # Each file's inode, size and time, from just before its hash was checked.

    def require_unchanged(self) -> None:
        """Files are read when they are first needed, and by then a newer export may stand in their place."""
        for file, stamp in self.stamps.items():
            if stamp_of(file) != stamp:
                raise InputError(f"{file} was replaced or removed after the bundle was loaded; load it again")

    def checkpoint_manifest(self) -> CheckpointManifest:
        """The checkpoint's files are not hashed again here, since `open_bundle` has checked them."""
        self.require_unchanged()
        return read_manifest(self.path / CHECKPOINT, "checkpoint", CheckpointManifest, check=False)[0]

    def program(self, name: str = "", more: Iterable[type[Op]] = ()) -> Program:
        """Read the program, and check it against the codec. Raise BackendUnavailable if the bundle has none.

        `name` chooses one of the extra programs that only the ONNX writer reads. Those may use `more` kinds of
        operator.
        """
        import safetensors.numpy

        text, weights = (self.path / file for file in program_names(name))
        checkpoint, stored = self.checkpoint_manifest(), text in self.stamps
        if not stored and (self.manifest.declined or checkpoint.module):
            old = f"the module {checkpoint.module} was exported without a program; export it again"
            raise BackendUnavailable(self.manifest.declined or old)
        try:
            arrays = safetensors.numpy.load_file(self.path / CHECKPOINT / WEIGHTS)
            if stored:
                arrays |= safetensors.numpy.load_file(weights)
                program = load_program(json.loads(text.read_bytes()), arrays, more)
            else:
                program = migrated(self.codec, checkpoint.task, arrays)
            inputs = {name: spec.type for name, spec in self.codec.program_inputs.items()}
            program.require_of(inputs, self.codec.output.types)
        except (safetensors.SafetensorError, KeyError, ValueError, OSError, RecursionError) as error:
            file = text if stored else self.path / CHECKPOINT / NAME
            raise InputError(f"{file} does not describe a network for this task ({error}); export it again") from None
        finally:
            self.require_unchanged()
        return program

    @property
    def largest(self) -> Dims:
        """The sizes past which an item is refused, on every backend."""
        first = next(iter(self.codec.forms))
        return cover([bucket.dims for bucket in self.manifest.buckets if (bucket.form, bucket.batch) == (first, 1)])

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of the manifest, which covers every file, and of the checkpoint's weights."""
        return {"bundle_sha256": sha256(self.path / NAME), "source_sha256": sha256(self.path / CHECKPOINT / WEIGHTS)}

    def onnx_file(self, bucket: Bucket, precision: str) -> Path:
        return self.path / onnx_name(bucket, precision)

    def cases(self, most: int | None = None) -> list[Case]:
        """The golden cases, with the typical ones first."""
        return list(islice(read_cases(self.path / GOLDEN, self.codec), most))

    def require_not_refused(self, backend: str, precision: str) -> None:
        """Raise if `export` refused this backend. A bundle without verdicts was written only if all passed."""
        own = [each for each in self.manifest.verdicts if each.precision == precision]
        for verdict in own:
            if verdict.backend == backend and not verdict.passed:
                others = " or ".join(each.backend for each in own if each.passed).replace(EMULATION, "a GPU backend")
                what = "the ONNX files" if backend == checker_of_files(precision) else "it"
                raise BackendUnavailable(f"export refused {what} in {precision} ({verdict.reason}); use {others}")

    def choose_precision(self, precision: str | None) -> str:
        held = self.manifest.precisions
        if precision is not None and precision not in held:
            require_known_precision(precision)
            raise InputError(
                f"{self.path} holds {', '.join(held)}, not {precision}; export it with --precision {precision}"
            )
        return precision or held[0]


def require_known_precision(name: str) -> None:
    if name not in PRECISIONS:
        raise unknown("precision", name, PRECISIONS)


def program_names(name: str) -> tuple[str, str]:
    return (f"program/{name}.json", f"program/{name}.safetensors") if name else (PROGRAM, PROGRAM_ARRAYS)


def write_program(bundle: Path, program: Program, name: str = "") -> None:
    """Write the program, one operator a line. Unchanged weights are referred to by name, and not copied."""
    import safetensors.numpy

    described, arrays = dump_program(program, safetensors.numpy.load_file(bundle / CHECKPOINT / WEIGHTS))
    text, weights = (bundle / file for file in program_names(name))
    text.parent.mkdir(exist_ok=True)
    text.write_bytes(json.dumps(described).replace('{"operator"', '\n{"operator"').encode())
    weights.write_bytes(safetensors.numpy.save(arrays))


def explain_bucket(name: str) -> str:
    """A bucket's name in words, for a message."""
    batch, sizes = re.findall(r"-b(\d+)", name)[0], re.findall(r"-([a-z]+)_(\d+)", name)
    limits = " of up to " + " and ".join(f"{n} {axis}" for axis, n in sizes) if sizes else ""
    return f"the bucket for {'one item' if batch == '1' else f'{batch} items'}{limits} ({name})"


def onnx_name(bucket: Bucket, precision: str) -> str:
    return f"onnx/{precision}-{bucket.name}.onnx"


def any_shape_name(precision: str) -> str:
    """The file of a network that was traced with symbolic sizes. `graphkiln onnx` works from it."""
    return f"onnx/any-shape-{precision}.onnx"


def taps(names: tuple[str, ...]) -> bytes:
    """Bytes that, appended to an ONNX file, make the values of these names outputs too."""
    import onnx

    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    return onnx.ModelProto(graph=onnx.GraphProto(output=outputs)).SerializeToString()


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Read a bundle's manifest, and check every file against it."""
    path = Path(path).resolve()  # The working folder may change, and a link may move on to the next release.
    patterns = ORIGINS, *(f"{folder}/[!.]*" for folder in (CHECKPOINT, "onnx", "program"))
    stamps = {file: stamp_of(file) for pattern in patterns for file in path.glob(pattern)}
    manifest, files = read_manifest(path, "bundle", BundleManifest)
    with located(path / NAME):
        codec = load_codec(manifest.codec)
        if not manifest.buckets or not manifest.precisions:
            raise InputError("it lists no buckets or no precisions; export the bundle again")
        needed = [onnx_name(bucket, p) for bucket in manifest.buckets for p in manifest.precisions]
        needed += [PROGRAM, PROGRAM_ARRAYS] * (path / PROGRAM in stamps) + [ORIGINS] * (path / ORIGINS in stamps)
        for name in (GOLDEN, TAPS, *needed):
            if name not in files:
                raise InputError(f"it has no hash for {name}; export the bundle again")
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    return Bundle(path, manifest, codec, digest, stamps)


def stamp_of(file: Path) -> Stamp:
    try:
        found = file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns

"""The manifest of a stored folder: its kind, its format version, and each file's SHA-256.

Every manifest.json has these fields:

- format: "graphkiln " and then the kind, which is a key of `VERSIONS`.
- format_version: a version newer than that in `VERSIONS` is refused.
- files: each file's relative path and SHA-256.
- sha256: the hash of all other fields, in order, as `json.dumps` writes them by default.

The rest are the fields of a dataclass: `CheckpointManifest` below, `BundleManifest` in bundle.py, or `EnginesManifest`
in engines.py.

Older versions must keep opening, and tests/formats/ has a sample of each. So a new field needs a default that gives the
older version's answers. Version 2 added tasks and the verdicts. Version 3 added the program, the origins and the
readings.
"""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from graphkiln.runtime.chemistry.probes import Readings
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.schema import parse

T = TypeVar("T")

NAME = "manifest.json"
SEAL = "sha256"
MODULE = "module"
WEIGHTS = "weights.safetensors"
VERSIONS = {"checkpoint": 3, "bundle": 3, "engines": 1, "training state": 1, "triton model": 1}
PACKED_MAGIC = b"graphkiln packed"
_REMEDY = "copy it again, or create it again"


@dataclasses.dataclass(frozen=True)
class CheckpointManifest:
    # The task's `name`, the architecture as `model`, and what is needed to use it: encoding, classes and scaling.
    task: dict[str, Any]
    parameters: int  # The number of weights.
    training: dict[str, Any]  # How it was made, and its scores. Nothing depends on this part.
    readings: Readings | None = None  # For a model of molecules: how its RDKit read the test molecules.

    @property
    def module(self) -> str | None:
        """The class of the user's own module, if one was exported in place of a network of ours."""
        model = self.task.get("model")
        return model.get(MODULE) if isinstance(model, dict) else None


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def seal_of(content: dict[str, Any]) -> str:
    """The hash of a manifest's other fields. It is of their values, so indentation and line ends do not count."""
    return hashlib.sha256(
        json.dumps({key: value for key, value in content.items() if key != SEAL}).encode()
    ).hexdigest()


def is_packed(path: Path) -> bool:
    """Whether the path is a packed file, by its first bytes or by the suffix .gk."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(PACKED_MAGIC)) == PACKED_MAGIC or path.suffix.lower() == ".gk"


def is_ours(folder: Path) -> bool:
    try:
        kind_of(folder)
    except InputError:
        return False
    return True


def kind_of(folder: Path) -> str:
    return _open(folder)[0]


def format_of(folder: Path) -> tuple[str, Any]:
    """The kind and the format version."""
    kind, content = _open(folder)
    return kind, content.get("format_version")


def write_manifest(folder: Path, kind: str, body: Any) -> None:
    """Write the dataclass `body` as the manifest, with the hash of every file in `folder` that is not hidden."""
    files = sorted(file for file in folder.rglob("[!.]*") if file.is_file() and file != folder / NAME)
    content = {
        "format": f"graphkiln {kind}",
        "format_version": VERSIONS[kind],
        **dataclasses.asdict(body),
        "files": {file.relative_to(folder).as_posix(): sha256(file) for file in files},
    }
    content[SEAL] = seal_of(content)
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
    (folder / NAME).write_text(text + "\n", encoding="utf-8", newline="\n")


def read_manifest(folder: Path, kind: str, body: type[T], *, check: bool = True) -> tuple[T, dict[str, str]]:
    """The manifest's body and file hashes, once its kind, version and every hash are found right."""
    found, content = _open(folder)
    if found != kind:
        hint = "; `graphkiln export` makes a bundle of it" if (found, kind) == ("checkpoint", "bundle") else ""
        raise InputError(f"{folder} is a {found}, not a {kind}{hint}")
    sealed = seal_of(content) == content.pop(SEAL, None)
    del content["format"]
    with located(folder / NAME):
        version = parse(int, content.pop("format_version", None), "format_version")
        if not 1 <= version <= VERSIONS[kind]:
            raise InputError(
                f"format version {version}, and this graphkiln reads up to {VERSIONS[kind]}; upgrade graphkiln"
            )
        if not sealed:
            raise InputError(f"it is altered: its fields do not have the SHA-256 that it states; {_REMEDY}")
        files = parse(dict[str, str], content.pop("files", None), "files")
        parsed = parse(body, content)
    for name, digest in files.items() if check else ():
        file = folder / name
        if not file.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder / NAME}: the path {name!r} leaves the {kind}; {_REMEDY}")
        if not file.is_file():
            raise InputError(f"{file} is missing from the {kind}; {_REMEDY}")
        if sha256(file) != digest:
            raise InputError(f"{file} is truncated or altered: its SHA-256 is not the manifest's; {_REMEDY}")
    return parsed, files


def _open(folder: Path) -> tuple[str, dict[str, Any]]:
    if not folder.exists():
        raise InputError(f"{folder} does not exist; check the path")
    if is_packed(folder):
        raise InputError(f"{folder} is a packed file, which serves only `predict` and `verify`; give its bundle")
    if folder.suffix.lower() in (".pt", ".pth", ".ckpt") and folder.is_file():
        raise InputError(
            f"{folder} is a PyTorch file, and no checkpoint of graphkiln's; export your own module from Python, as "
            "docs/guides/own-model.md shows. For weights from the PPGN authors' code, run `graphkiln import`"
        )
    file = folder / NAME
    if not file.is_file():
        raise InputError(f"{folder} has no {NAME}; give the folder that `graphkiln train`, `import` or `export` wrote")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}); {_REMEDY}") from None
    name = content.get("format") if isinstance(content, dict) else None
    if not isinstance(name, str) or not name.startswith("graphkiln "):
        raise InputError(f"{file} is not a graphkiln manifest; check the path")
    return name.removeprefix("graphkiln "), content

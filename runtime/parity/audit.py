"""The record of a verification: when it ran, on which bundle and machine, and what it did not check."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from graphkiln.runtime.backends import BACKENDS, NotRun
from graphkiln.runtime.backends.cpu import cpu_name
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.readings import stored_readings
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.manifest import sha256
from graphkiln.runtime.tasks.graphs.codec import molecule_style

GOLDEN_CASES = "the original's answers on the golden cases, as export stored them"
_PACKAGES = "graphkiln", "numpy", "torch", "rdkit"


@dataclass(frozen=True)
class Audit:
    date: str  # In UTC.
    bundle_sha256: str | None  # None if the bundle could not be opened.
    source_sha256: str | None
    reference: str | None  # What the answers were compared with.
    versions: dict[str, str]  # The version of each package, and of each backend's library.
    hardware: dict[str, str]
    exact: tuple[str, ...]  # The claims that hold for every input, unless a check has failed.
    tested: tuple[str, ...]  # The claims that were only tried on cases.
    not_checked: tuple[str, ...]
    file_sha256: str | None = None  # Set if a single ONNX file was checked against the bundle.


def installed(packages: Sequence[str]) -> dict[str, str]:
    """The versions of Python, and of those packages that are there."""
    versions = {"python": platform.python_version()}
    for name in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def audit(
    bundle: Bundle | None,
    reference: str | None,
    results: Sequence[ParityReport | NotRun],
    identities: Mapping[str, tuple[str, str]],
    file: Path | None = None,
) -> Audit:
    """`identities` has the library and the device of each backend that ran."""
    hashes, ran = bundle.hashes if bundle else {}, [each for each in results if isinstance(each, ParityReport)]
    return Audit(
        datetime.now(UTC).isoformat(timespec="seconds"),
        hashes.get("bundle_sha256"),
        hashes.get("source_sha256"),
        reference,
        installed(_PACKAGES) | {name: library for name, (library, _) in identities.items()},
        {"system": platform.platform(), "cpu": cpu_name()} | {name: device for name, (_, device) in identities.items()},
        tuple(_exact(ran)),
        tuple(_tested(bundle, ran)),
        tuple(dict.fromkeys(_left_open(bundle, results, file))),
        sha256(file) if file else None,
    )


def _exact(results: Sequence[ParityReport]) -> Iterator[str]:
    for each in results:
        if each.weights and not each.weights.failures:
            where = "in the files that its engines were built from, " * _hides_weights(each.backend)
            yield f"{each.backend} in {each.precision}: {where}{each.weights}"


def _tested(bundle: Bundle | None, results: Sequence[ParityReport]) -> Iterator[str]:
    if bundle and any(each.weights for each in results) and not bundle.manifest.untested:
        yield "at export: the operators in fp32, with redrawn weights that make the units fire"
    for each in results:
        yield f"{each.backend} in {each.precision}: the answers on {each.cases} cases"


def _hides_weights(backend: str) -> bool:
    """Whether the backend's engines hold the weights. Those of native-cuda hold only machine code."""
    return backend in BACKENDS and bool(BACKENDS[backend].builder) and backend != "native-cuda"


def _left_open(bundle: Bundle | None, results: Sequence[ParityReport | NotRun], file: Path | None) -> Iterator[str]:
    if not bundle or not results:
        yield "anything: no check ran"
        return
    for precision in () if file else bundle.manifest.precisions:
        if all(each.precision != precision for each in results):
            yield f"{precision}, which the bundle holds too"
    for precision in () if file else dict.fromkeys(each.precision for each in results):
        named = {each.backend for each in results if each.precision == precision}
        if others := [name for name in BACKENDS if name not in named]:
            yield f"{', '.join(others)} in {precision}: not asked for"
    for each in results:
        if isinstance(each, NotRun):
            yield f"{each.backend} in {each.precision}: {each.reason}"
            continue
        if each.status == "emulated":
            yield f"{each.backend} in {each.precision} on a GPU: its kernels were only emulated"
        if each.precision != "fp32":
            yield f"single answers in {each.precision}, short of a gross error: it is judged on the cases as a whole"
        if each.precision == "int8" and not each.criterion.startswith("rounding"):
            yield "in int8, labels and features that the data lacked: their answers need only be finite"
        if not each.weights:
            unreached = f", and no case has {', '.join(each.unreached)}" * bool(each.unreached)
            yield f"the weights themselves: the bundle is older than that check{unreached}; export it again"
        elif each.weights.hashed:
            yield f"in {each.precision}, the arrays made from {', '.join(each.weights.hashed)}, beyond their hashes"
        if _hides_weights(each.backend):
            yield f"the weights inside the engines of {each.backend}: they are tested on the cases"
    if bundle.manifest.untested:
        yield f"the operators with redrawn weights: {bundle.manifest.untested}"
    if molecule_style(bundle.codec) and not stored_readings(bundle):
        yield "how RDKit reads molecules: it is not installed here, or the bundle is older than that check"
    yield "the answers on other inputs than the cases: that part is a test, and no proof"
    yield "whether the original is a good model: `graphkiln evaluate` measures that"

"""What makes a verification a record that can be filed: when, of what, on what, and what it leaves open."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata

from graphkiln.runtime.backends import BACKENDS, NotRun
from graphkiln.runtime.backends.cpu import cpu_name
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.readings import stored_readings
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.tasks.graphs.codec import molecule_style

GOLDEN_CASES = "the original's answers on the golden cases, as export stored them"
_PACKAGES = "graphkiln", "numpy", "torch", "rdkit"


@dataclass(frozen=True)
class Audit:
    date: str  # In UTC.
    bundle_sha256: str | None  # None if the bundle could not be opened.
    source_sha256: str | None
    reference: str | None  # What the answers were compared with.
    versions: dict[str, str]  # Of the packages, and of each backend's library.
    hardware: dict[str, str]
    not_checked: tuple[str, ...]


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
) -> Audit:
    """`identities` has the library and the device of each backend that ran."""
    hashes = bundle.hashes if bundle else {}
    return Audit(
        datetime.now(UTC).isoformat(timespec="seconds"),
        hashes.get("bundle_sha256"),
        hashes.get("source_sha256"),
        reference,
        installed(_PACKAGES) | {name: library for name, (library, _) in identities.items()},
        {"system": platform.platform(), "cpu": cpu_name()} | {name: device for name, (_, device) in identities.items()},
        tuple(dict.fromkeys(_left_open(bundle, results))),
    )


def _left_open(bundle: Bundle | None, results: Sequence[ParityReport | NotRun]) -> Iterator[str]:
    if not bundle or not results:
        yield "anything: no check ran"
        return
    for precision in bundle.manifest.precisions:
        if all(each.precision != precision for each in results):
            yield f"{precision}, which the bundle holds too"
    for precision in dict.fromkeys(each.precision for each in results):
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
    if molecule_style(bundle.codec) and not stored_readings(bundle):
        yield "how RDKit reads molecules: it is not installed here, or the bundle is older than that check"
    yield "inputs other than the cases: parity is a test, and no proof"
    yield "whether the original is a good model: `graphkiln evaluate` measures that"

"""What Python needs to know of a packed file. All else in it is read by the library alone."""

import ctypes
import json
import os
from dataclasses import dataclass
from pathlib import Path

from graphkiln.runtime.backends.native.library import library
from graphkiln.runtime.chemistry.probes import Readings
from graphkiln.runtime.errors import BackendUnavailable, InputError, located
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.bundle import Bundle, BundleManifest, require_known_precision, stamp_of
from graphkiln.runtime.store.manifest import CheckpointManifest
from graphkiln.runtime.tasks.codec import load_codec


@dataclass(frozen=True)
class About:
    manifest: BundleManifest  # The bundle's, with one precision.
    hashes: dict[str, str]
    readings: Readings | None
    criterion: str
    typical: tuple[bool, ...]  # For each golden case, whether it is no edge case.
    weights_checked: bool  # By `pack`. A bundle may be older than that check.


@dataclass(frozen=True)
class PackedFile(Bundle):
    about: About

    def checkpoint_manifest(self) -> CheckpointManifest:
        return CheckpointManifest({}, 0, {}, self.about.readings)

    @property
    def hashes(self) -> dict[str, str]:
        return self.about.hashes

    def allow(self, **given: object) -> None:
        """Refuse any of these options that was given, since only a bundle takes them."""
        for name in (name for name, value in given.items() if value is not None and value is not False):
            raise InputError(
                f"{self.path} is a packed file, which takes no --{name.replace('_', '-')}; give its bundle"
            )

    def choose_precision(self, precision: str | None) -> str:
        own = self.manifest.precisions[0]
        if precision is not None and precision != own:
            require_known_precision(precision)
            raise InputError(f"{self.path} holds {own}, not {precision}; pack it with --precision {precision}")
        return own


def open_packed(path: str | os.PathLike[str]) -> PackedFile:
    stamps = {(path := Path(path).resolve()): stamp_of(path)}
    try:
        library().gk_internal_about(os.fsencode(path), ctypes.byref(text := ctypes.c_char_p()))
    except BackendUnavailable as error:
        raise BackendUnavailable(f"this install cannot read a packed file: {error}") from None
    with located(path):
        try:
            about = parse(About, json.loads(text.value or b""))
        except ValueError as error:
            raise InputError(f"its description is damaged ({error}); pack it again") from None
        digest = f"{about.hashes} {about.manifest.precisions}"
        return PackedFile(path, about.manifest, load_codec(about.manifest.codec), digest, stamps, about)

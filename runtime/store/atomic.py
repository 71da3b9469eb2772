"""Outputs that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.manifest import is_ours, kind_of


def check_target(target: Path, *, force: bool, folder: bool, inputs: Iterable[object] = ()) -> None:
    """Refuse an output path before any work is spent on it. Paths among `inputs` must survive the write."""
    if not target.exists():
        parent = next(parent for parent in target.resolve().parents if parent.exists())
        if not parent.is_dir():
            raise InputError(f"{target} cannot be written, since {parent} is a file; choose another path")
        return
    for source in (Path(source) for source in inputs if isinstance(source, str | os.PathLike)):
        if source.resolve().is_relative_to(target.resolve()):
            raise InputError(f"replacing {target} would destroy the input {source}; choose another path")
        if not folder and target.resolve().is_relative_to(source.resolve()) and is_ours(source):
            raise InputError(f"{target} is part of the {kind_of(source)} {source}; choose another path")
    if target.is_dir() != folder:
        found, wanted = ("file", "folder") if folder else ("folder", "file")
        raise InputError(f"{target} is a {found}, and the output is a {wanted}; choose another path")
    if folder and any(target.iterdir()) and not is_ours(target):
        raise InputError(
            f"{target} is a folder that graphkiln did not write, so it is never replaced; choose another path"
        )
    if not force and (not folder or any(target.iterdir())):
        raise InputError(f"{target} exists; choose another path, or pass --force to replace it")


@contextmanager
def publish(target: Path, *, force: bool, folder: bool) -> Iterator[Path]:
    """Yield a scratch path beside `target`, and move it there if the block ends without an error."""
    check_target(target, force=force, folder=folder)
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".tmp", dir=target.parent))
    draft, old = scratch / target.name, scratch / f"{target.name}.old"
    try:
        if folder:
            draft.mkdir()
        yield draft
        for file in draft.rglob("*") if folder else [draft]:
            if file.is_file():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
        check_target(target, force=force, folder=folder)
        if folder and target.exists():
            target.rename(old)  # A folder cannot be renamed over another.
        draft.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def discard(folder: Path) -> None:
    """Remove a folder at one stroke, so that a kill never leaves half of it under its name."""
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", suffix=".tmp", dir=folder.parent))
    folder.rename(scratch / folder.name)
    shutil.rmtree(scratch, ignore_errors=True)

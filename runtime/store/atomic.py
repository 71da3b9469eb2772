"""Outputs that appear whole or not at all."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
    with _scratch_beside(target) as scratch:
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


def discard(folder: Path) -> None:
    """Remove a folder at one stroke, so that a kill never leaves half of it under its name."""
    with _scratch_beside(folder) as scratch:
        folder.rename(scratch / folder.name)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    with tidying_up(), ExitStack() as stack:
        for _ in range(2):  # A signal may break off the first.
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        scratch.mkdir(0o700)
        yield scratch


@contextmanager
def tidying_up() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block, as Ctrl-C does, and only then end the process. Other handlers stay."""
    caught, owner = list[int](), os.getpid()

    def unwind(number: int, frame: object) -> None:
        if os.getpid() != owner:  # A forked worker has nothing to tidy.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        caught.append(number)
        if len(caught) == 1:
            raise SystemExit(128 + number)

    wanted = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    wanted = wanted if threading.current_thread() is threading.main_thread() else []
    taken = [number for number in wanted if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])

"""Atomic writes: an output is written beside its target and then renamed, so it appears whole or not at all."""

import os
import secrets
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.manifest import is_ours, kind_of

_ACCESS_LIST = "system.posix_acl_access"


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
    if _is_stream(target):
        return
    if not folder and not target.is_file():
        raise InputError(f"{target} is a disk or a socket, and the output is a file; choose another path")
    if folder and any(target.iterdir()) and not is_ours(target):
        raise InputError(
            f"{target} is a folder that graphkiln did not write, so it is never replaced; choose another path"
        )
    if not force and (not folder or any(target.iterdir())):
        raise InputError(f"{target} exists; choose another path, or pass --force to replace it")


@contextmanager
def publish(target: Path, *, force: bool, folder: bool) -> Iterator[Path]:
    """Yield a scratch path beside `target`, and move it there if the block ends without an error.

    The new file gets the permissions of the one it replaces. A pipe or a terminal is written to, not replaced.
    """
    check_target(target, force=force, folder=folder)
    if _is_stream(target):
        with _scratch_beside(Path(tempfile.gettempdir(), target.name)) as scratch:
            yield scratch / target.name
            with (scratch / target.name).open("rb") as source, target.open("wb") as stream:
                shutil.copyfileobj(source, stream)
        return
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
            for new in [*draft.rglob("*"), draft] if folder else [draft]:
                if (replaced := target / new.relative_to(draft)).exists():
                    _copy_access(replaced, new)
            if folder and target.exists():
                target.rename(old)  # A folder cannot be renamed over another.
            draft.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _copy_access(old: Path, new: Path) -> None:
    """Copy the owner, the group and the permissions, as far as this user may.

    If the group cannot be kept, the group's permissions are dropped, so that no other group gains them.
    """
    before = old.stat()
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(new, owner, group)
    with suppress(OSError, AttributeError):  # The file has no access list, or this is not Linux.
        os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    new.chmod(stat.S_IMODE(before.st_mode) & ~(stat.S_IRWXG * (new.stat().st_gid != before.st_gid)))


def discard(folder: Path) -> None:
    """Remove a folder at one stroke, so that a kill never leaves half of it under its name."""
    with _scratch_beside(folder) as scratch:
        folder.rename(scratch / folder.name)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    with tidying_up(), ExitStack() as stack:
        for _ in range(2):  # Remove it twice, since a signal may interrupt the first try.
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

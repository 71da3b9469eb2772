"""The files behind a path, which may be a zip, a folder or a file."""

import importlib
import io
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located

ENCODING = ContextVar("encoding", default="utf-8")  # The encoding of the user's data files.
_PACKERS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2"}  # Imported on demand: a Python may be built without one.
_PACKED_SAMPLE = 1 << 18
_UNPACKED_SAMPLE = {"gzip": 1 << 28, "lzma": 1 << 26, "bz2": 1 << 25}  # The bytes that each can unpack in a moment.


@dataclass(frozen=True)
class File:
    """A file on disk, or a member of the zip at `path`. Archives are read in place, never unpacked."""

    path: Path
    member: str | None = None

    @property
    def key(self) -> PurePosixPath:
        """Its path in lower case and without .gz, .xz or .bz2, by which formats are recognised."""
        return self._name.with_suffix("") if self._name.suffix in _PACKERS else self._name

    @property
    def _name(self) -> PurePosixPath:
        return PurePosixPath((self.member or self.path.as_posix()).lower())

    def __str__(self) -> str:
        return f"{self.path}:{PurePosixPath(self.member)}" if self.member else str(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                stream: Any = stack.enter_context(self.path.open("rb"))
                size = self.path.stat().st_size
                if self.member:
                    archive = zipfile.ZipFile(stream)
                    stream = stack.enter_context(archive.open(self.member))
                    size = archive.getinfo(self.member).file_size
                if packer := _PACKERS.get(self._name.suffix):
                    library = importlib.import_module(packer)
                    with located(self):
                        _check_unpacked_size(library, stream, size)
                    stream = stack.enter_context(library.open(stream))
                yield stream
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each unpacker raises its own kinds of error.
            raise InputError(f"{self} cannot be read ({error}); check the file, or copy it again") from None

    @contextmanager
    def _text(self, encoding: str = "") -> Iterator[io.TextIOWrapper]:
        """A byte that is no text becomes U+FFFD, and harms only its own field."""
        with self.open() as stream:
            yield io.TextIOWrapper(stream, encoding or ENCODING.get(), errors="replace")

    def lines(self, encoding: str = "") -> Iterator[tuple[int, str]]:
        """Each line with its number, from 1."""
        with self._text(encoding) as text:
            number, total = 0, 0
            packed = self._name.suffix in _PACKERS
            while line := text.readline(limits.LINE_CHARACTERS + 1):
                number, total = number + 1, total + len(line) * packed
                if len(line) > limits.LINE_CHARACTERS or total > limits.UNPACKED_BYTES:
                    with located(f"{self}, line {number}"):
                        limits.check_limit("the line's length", len(line), limits.LINE_CHARACTERS)
                        limits.check_limit("the unpacked size", total, limits.UNPACKED_BYTES)
                if number < 3 and "\0" in (line if number == 1 else line[0]):
                    raise InputError(
                        f"{self} holds zero bytes, so it is not {text.encoding} text. If it is UTF-16, as Excel's "
                        '"Unicode text" and PowerShell\'s output are, pass --encoding utf-16'
                    )
                yield number, line.removeprefix("\ufeff")  # Files that were joined have a mark on later lines too.


class _Trickle(io.BytesIO):
    """Gives little at a time, so that its position shows how much an unpacker has used."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(min(size, 128) if size is not None and size >= 0 else size)


def _check_unpacked_size(library: Any, stream: IO[bytes], size: int) -> None:
    """Refuse a file that unpacks to too much. The size is estimated from its start, since no header gives it."""
    start, unpacked = _Trickle(stream.read(_PACKED_SAMPLE)), 0
    stream.seek(0)
    with suppress(EOFError), library.open(start) as sample:
        while unpacked < _UNPACKED_SAMPLE[library.__name__] and (part := sample.read1(1 << 20)):
            unpacked += len(part)
    estimate = unpacked * size // max(1, start.tell())
    try:
        limits.check_limit("the unpacked size, to judge by its start,", estimate, limits.UNPACKED_BYTES)
    except InputError as error:
        raise InputError(f"{error}; unpack it first") from None


def files_in(path: Path) -> list[File]:
    """Every file in a folder or zip, less hidden ones such as macOS adds; or the file itself."""
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if path.is_dir():
        found = sorted(file for file in path.rglob("*") if file.is_file())
        return [File(file) for file in found if _visible(file.relative_to(path).parts)]
    if path.suffix.lower() != ".zip":
        return [File(path)]
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename and not member.is_dir()]
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is not a whole zip file ({error}); copy it again") from None
    with located(path):
        limits.check_limit("the unpacked size", sum(m.file_size for m in members), limits.UNPACKED_BYTES)
    return [File(path, m.filename) for m in members if _visible(PurePosixPath(m.filename).parts)]


def only_file(path: Path, suffixes: tuple[str, ...]) -> File:
    """The file itself, whatever its name; or the one in a folder or zip that has one of these suffixes."""
    files = files_in(path)
    if files != [File(path)]:
        files = [file for file in files if file.key.suffix in suffixes]
    if len(files) != 1:
        raise InputError(f"{path} holds {len(files)} {suffixes[0]} files; give exactly one")
    return files[0]


def _visible(parts: tuple[str, ...]) -> bool:
    return not any(part.startswith(".") or part == "__MACOSX" for part in parts)

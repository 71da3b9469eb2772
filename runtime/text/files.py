"""The files behind a path, which may be a zip, a folder or a file."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located


@dataclass(frozen=True)
class File:
    """A file on disk, or a member of the zip at `path`. Archives are read in place, never unpacked."""

    path: Path
    member: str | None = None

    @property
    def key(self) -> PurePosixPath:
        """Its path in lower case and without .gz, by which formats are recognised."""
        return PurePosixPath((self.member or self.path.as_posix()).lower().removesuffix(".gz"))

    def __str__(self) -> str:
        return f"{self.path}:{PurePosixPath(self.member)}" if self.member else str(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                stream: Any = stack.enter_context(self.path.open("rb"))
                if self.member:
                    stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
                if (self.member or self.path.name).lower().endswith(".gz"):
                    stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
                yield stream
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise InputError(f"{self} cannot be read ({error}); check the file, or copy it again") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, from 1."""
        with self.open() as stream:
            text, number, total = io.TextIOWrapper(stream, encoding="utf-8-sig"), 0, 0
            try:
                while line := text.readline(limits.LINE_CHARACTERS + 1):
                    number, total = number + 1, total + len(line)
                    if len(line) > limits.LINE_CHARACTERS or total > limits.UNPACKED_BYTES:
                        with located(f"{self}, line {number}"):
                            limits.check_limit("the line's length", len(line), limits.LINE_CHARACTERS)
                            limits.check_limit("the file's size", total, limits.UNPACKED_BYTES)
                    yield number, line
            except UnicodeDecodeError:
                raise InputError(f"{self} is not UTF-8 text; if it is the right file, save it as UTF-8") from None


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
            members = [member for member in archive.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, NotImplementedError) as error:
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

"""What readers take and give."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

from graphkiln.runtime.errors import UNDECODED, InputError
from graphkiln.runtime.readers.text.cells import canonical
from graphkiln.runtime.schema import unknown

T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """One item of a file, with its label if the file has one."""

    item: Any  # Or the InputError that says why it could not be read, if `keep_bad` was asked for.
    target: Any = None
    id: str | int = 0  # The file's own id, or the item's position from 0.
    place: str = "item"  # Where it stands, for messages.
    fields: Mapping[str, Any] = field(default_factory=dict)  # Its other columns, where a task finds its targets.
    decimal_comma: bool = field(default=False, kw_only=True)  # Whether the numbers in `fields` use a decimal comma.
    row: Mapping[str, Any] | None = field(default=None, kw_only=True)  # All columns, the item's included.

    @property
    def key(self) -> tuple[str, str | int]:
        """Identifies the item across two readings of its file."""
        return self.place, self.id

    def explain(self, error: Exception) -> str:
        """The error with this item's place, unless it names a place in the file itself."""
        named = str(error).startswith((f"{self.place} ", self.place.rsplit(", line ", 1)[0] + ", line "))
        return str(error) if named else f"{self.place}: {error}"


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file."""

    flags: Mapping[str, Any] = field(default_factory=dict)  # The flags that the user gave. Each task takes some.
    keep_bad: bool = False  # Yield an item that cannot be read as its error, rather than raise it.
    largest: Mapping[str, int] = field(default_factory=dict)  # A bundle's sizes, so that no reader works in vain.

    def allow(self, what: str, *names: str) -> None:
        allow_flags(self.flags, what, *names)

    def chosen(self, kind: type[T], what: str) -> T:
        """The flags as a task's own dataclass of them."""
        self.allow(what, *get_type_hints(kind))
        return kind(**self.flags)


def allow_flags(flags: Iterable[str], what: str, *names: str) -> None:
    """Refuse any flag that is not among `names`, rather than pass over it."""
    for name in flags:
        if name not in names:
            raise InputError(f"--{name.replace('_', '-')} does not apply to {what}; leave it out")


def attempt(make: Callable[..., T], *arguments: Any) -> T | InputError:
    """The result, or the error: one bad item need not end the reading of a file."""
    try:
        return make(*arguments)
    except InputError as error:
        return error


def checked(records: Iterable[Record], path: object, options: ReadOptions) -> Iterator[Record]:
    """Raises at the first bad item, unless those are to be kept; and if there is no item at all."""
    record = None
    for record in records:
        if isinstance(record.item, InputError) and not options.keep_bad:
            raise InputError(record.explain(record.item))
        if isinstance(record.id, str) and UNDECODED in record.id:  # Not one bad item: the file's encoding is wrong.
            raise InputError(f"{record.place}: the id {record.id[:60]!r} cannot be read")
        yield record
    if record is None:
        raise InputError(f"{path} holds no items; give a file with at least one")


def normal(name: str) -> str:
    """A column's name as it is compared: letter case and spacing do not count, and an underscore is a space."""
    return "_".join(canonical(name).replace("_", " ").split()).casefold()


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def field_name(fields: Iterable[str], name: str) -> str | None:
    return name if name in fields else next((key for key in fields if normal(key) == normal(name)), None)


def find_field(fields: Mapping[str, Any], name: str) -> str:
    """The file's own spelling of a column's name."""
    found = field_name(fields, name)
    if found is None:
        raise unknown("column", name, fields)
    return found

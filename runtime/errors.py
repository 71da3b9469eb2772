"""The errors that a user can cause. Each carries the command line's exit status."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

UNDECODED = "\N{REPLACEMENT CHARACTER}"  # Replaces a byte that the file's encoding cannot decode.
ENCODING_HINT = f"{UNDECODED} stands for a byte that is no text; name the file's encoding, as in --encoding cp1252"


class GraphkilnError(Exception):
    """Base of every error that graphkiln raises on purpose."""

    exit_status = 2


class InputError(GraphkilnError, ValueError):
    """A file, item or setting is wrong. The message names the place, the value and the remedy."""

    def __init__(self, message: str = "") -> None:
        unexplained = UNDECODED in message and ENCODING_HINT not in message
        super().__init__(f"{message}. {ENCODING_HINT}" if unexplained else message)


class CheckFailed(GraphkilnError):
    """A result cannot be trusted: parity failed, or a network produced NaN or infinity."""

    exit_status = 1


class WorkFailed(CheckFailed):
    """No check failed, but the work broke off, as training that diverges does. Programs catch it as a CheckFailed."""

    exit_status = 5


class BackendUnavailable(GraphkilnError):
    """The backend or library that was asked for cannot run here."""

    exit_status = 3


class PassedOver(BackendUnavailable):
    """A backend that the user would expect cannot run. `auto` warns of this before it tries the next one."""


class GraphkilnWarning(UserWarning):
    """Something works, but not as the user may expect."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefix any InputError raised inside with where it happened."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def first_few(names: Sequence[str], most: int) -> str:
    """For a message: "a, b and 3 more"."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)

"""The errors that a user can cause. Each carries the command line's exit status."""

from collections.abc import Iterator
from contextlib import contextmanager


class GraphkilnError(Exception):
    """Base of every error that graphkiln raises on purpose."""

    exit_status = 2


class InputError(GraphkilnError, ValueError):
    """A file, item or setting is wrong. The message names the place, the value and the remedy."""


class CheckFailed(GraphkilnError):
    """A result cannot be trusted: parity failed, or a network produced NaN or infinity."""

    exit_status = 1


class BackendUnavailable(GraphkilnError):
    """The backend or library that was asked for cannot run here."""

    exit_status = 3


class GraphkilnWarning(UserWarning):
    """Something works, but not as the user may expect."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefix any InputError raised inside with where it happened."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None

"""Why one of the C++ extensions is missing."""

from pathlib import Path


def why_missing(name: str) -> str:
    """The reason, for a message.

    `name` is the extension's path from this folder, such as tasks/graphs/_host. If it did not compile, setup.py has
    left the compiler's error in NAME.failed.
    """
    note = Path(__file__).parent / f"{name}.failed"
    if not note.exists():
        return "this copy of graphkiln was not built on this system; install it again here"
    return (
        f"the install could not compile it: {note.read_text(encoding='utf-8')}; fix that, and install graphkiln again"
    )

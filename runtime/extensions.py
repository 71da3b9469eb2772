"""Why one of the C++ extensions is missing."""

from pathlib import Path


def why_missing(name: str) -> str:
    """`name` is its path from this folder, such as tasks/graphs/_host. setup.py has noted the compiler's error."""
    note = Path(__file__).parent / f"{name}.failed"
    if not note.exists():
        return "this copy of graphkiln was not built on this system; install it again here"
    return (
        f"the install could not compile it: {note.read_text(encoding='utf-8')}; mend that, and install graphkiln again"
    )

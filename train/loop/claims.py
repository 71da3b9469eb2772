"""One run at a time for each output."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from graphkiln.runtime.errors import InputError
from graphkiln.train.loop.distributed import rank

_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP}  # What some network file systems answer.


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Refuse `out` while another run has it. The system holds the lock, so a run that was killed holds nothing."""
    file = out.resolve().with_name(f".{out.resolve().name}.lock")
    with ExitStack() as stack:
        if not rank():  # Under torchrun, the first process writes.
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(file, timeout=0))
            except Timeout:
                raise InputError(f"another run is training into {out}; wait for it, or choose another path") from None
            except NotImplementedError:  # Older releases of filelock, for ENOSYS.
                pass
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            stack.callback(_remove, file)
        yield


def _remove(file: Path) -> None:
    with suppress(OSError):  # Windows removes no open file; there filelock does, once it has closed it.
        file.unlink()

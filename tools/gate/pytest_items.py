"""The tests that the pytest plugin makes."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from graphkiln.runtime.backends import ALL, BACKENDS, NotRun
from graphkiln.runtime.errors import BackendUnavailable, CheckFailed, GraphkilnError
from graphkiln.runtime.parity.verification import EMULATION, backends_to_verify, verify
from graphkiln.runtime.schema import unknown
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.tools.formatting import shown


class ParityItem(pytest.Item):
    def __init__(self, *, check: Callable[[], object], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.check = check
        self.add_marker("graphkiln")

    def runtest(self) -> None:
        self.check()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return shown(excinfo.value) if isinstance(excinfo.value, GraphkilnError) else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.nodeid


def parity_items(
    session: pytest.Session, paths: Sequence[Path], required: Sequence[str], engine_dir: str | None
) -> Iterator[pytest.Item]:
    for name in set(required) - {*BACKENDS, EMULATION}:
        raise pytest.UsageError(str(unknown("backend to require", name, BACKENDS)))
    for path in dict.fromkeys(paths):
        checks: dict[str, Callable[[], object]] = {}
        try:
            bundle = open_bundle(path)
        except GraphkilnError:
            checks["opens"] = partial(open_bundle, path)
        else:
            for precision in bundle.manifest.precisions:
                for backend in [*BACKENDS, *[EMULATION] * (precision in ("fp16", "bf16"))]:
                    arguments = bundle, backend, precision, engine_dir, backend in required
                    checks[f"{backend}-{precision}"] = partial(_check_parity, *arguments)
                checks[f"some-backend-runs-{precision}"] = partial(_check_any_runs, bundle, precision, engine_dir)
        file = shown(os.path.relpath(path, session.config.rootpath))
        for name, check in checks.items():
            yield ParityItem.from_parent(session, name=name, nodeid=f"{file}::{name}", path=path, check=check)


def _check_parity(bundle: Bundle, backend: str, precision: str, engine_dir: str | None, required: bool) -> None:
    try:
        result = verify(bundle.path, backend, precision=precision, engine_dir=engine_dir)
        if isinstance(only := result.results[0], NotRun):
            raise BackendUnavailable(only.reason)
    except BackendUnavailable as error:
        if required:
            raise
        pytest.skip(f"not run: {shown(error)}")
    if not result.passed:
        raise CheckFailed("\n".join(map(str, result.failures)))


def _check_any_runs(bundle: Bundle, precision: str, engine_dir: str | None) -> None:
    """Fail if no backend runs this precision. Otherwise a run that skipped every backend would pass."""
    for backend in backends_to_verify(bundle, ALL, precision, None, engine_dir):
        if not isinstance(backend, NotRun):
            return backend.close()
    raise CheckFailed(f"no backend runs {precision} here, so it was not checked; see `graphkiln doctor`")

"""Makes a test of each bundle, backend and precision.

Every version of pytest loads this plugin in every run. So it imports and does nothing until a bundle is named.
"""

from __future__ import annotations

import glob

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("graphkiln")
    group.addoption("--graphkiln-bundle", action="append", default=[], metavar="PATH", help="verify this bundle")
    group.addoption(
        "--graphkiln-require",
        action="append",
        default=[],
        metavar="BACKEND",
        help="fail, rather than skip, if this backend cannot run",
    )
    group.addoption("--graphkiln-engine-dir", metavar="PATH", help="where `graphkiln build` put the engines")
    parser.addini("graphkiln_bundles", "bundles to verify: paths or patterns, from the root folder", type="linelist")
    parser.addini("graphkiln_require", "backends that fail, rather than skip, if they cannot run", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "graphkiln: the parity of a bundle on one backend")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    """The configured bundles join every run, except one that names only single files or tests."""
    if not any([*map(config.getoption, ["graphkiln_bundle", "graphkiln_require"]), config.getini("graphkiln_bundles")]):
        return
    if not hasattr(config, "args_source"):
        raise pytest.UsageError(f"graphkiln's checks need pytest 7.2 or later, and this is {pytest.__version__}")
    paths = [config.invocation_params.dir / path for path in config.getoption("graphkiln_bundle")]
    named = config.args_source == pytest.Config.ArgsSource.ARGS
    whole = not named or not all(argument.partition("::")[0].endswith(".py") for argument in config.args)
    for pattern in config.getini("graphkiln_bundles") if whole and not paths else ():
        found = sorted(glob.glob(pattern, root_dir=config.rootpath, recursive=True))  # noqa: PTH207
        paths += [config.rootpath / path for path in found or [pattern]]  # A missing bundle is a failed test.
    required = [*config.getoption("graphkiln_require"), *config.getini("graphkiln_require")]
    if paths:
        from graphkiln.tools.gate.pytest_items import parity_items

        items += parity_items(session, paths, required, config.getoption("graphkiln_engine_dir"))
    elif config.getoption("graphkiln_require"):
        raise pytest.UsageError("--graphkiln-require has no bundle to check; pass --graphkiln-bundle")

"""Compiles the extensions that setup.py lists, side by side, with any version of setuptools."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_LINKS = "build/typecheck"  # From `make links`. Through them, each extension lands in its package.


def compile_all(workers: int) -> dict[str, str]:
    """Return the error of each extension that failed, by its name."""

    def compile_one(name: str) -> str:
        done = subprocess.run([sys.executable, "-m", __name__, name], capture_output=True, text=True)
        return f"it did not compile: {done.stderr.strip()[-1500:]}" if done.returncode else ""

    names = [extension.name for extension in _setup().ext_modules]
    with ThreadPoolExecutor(workers) as pool:
        return {name: error for name, error in zip(names, pool.map(compile_one, names), strict=True) if error}


def _setup() -> Any:
    """Run setup.py, but stop before pyproject.toml is read, since an old setuptools would refuse that file."""
    import setuptools  # noqa: F401  # It provides distutils.

    # isort: split
    from distutils.core import run_setup

    return run_setup("setup.py", stop_after="init")


def _compile(name: str) -> None:
    from setuptools import Distribution

    setup = _setup()
    [extension] = (each for each in setup.ext_modules if each.name == name)
    extension.optional = False
    command: Any = Distribution({"ext_modules": [extension], "cmdclass": setup.cmdclass}).get_command_obj("build_ext")
    with tempfile.TemporaryDirectory() as objects:
        command.build_lib, command.build_temp = _LINKS, objects
        command.ensure_finalized()
        try:
            command.run()
        except Exception as error:  # A traceback would bury the compiler's own message.
            sys.exit(str(error)[-300:])


if __name__ == "__main__":
    _compile(sys.argv[1])

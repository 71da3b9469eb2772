"""Compiles libgraphkiln, the two extensions that take Python's items, and training's kernels. See pyproject.toml."""

import os
import runpy
import shlex
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

LIBRARY = runpy.run_path("runtime/library/build.py")


class BuildAndTell(build_ext):
    """pip hides a build's output. So beside an extension that fails, in whole or in part, NAME.failed says why."""

    def run(self) -> None:
        self.reasons: dict[str, str] = {}
        self.built: set[str] = set()
        super().run()
        for each in self.extensions:
            built = Path(self.get_ext_fullpath(each.name))
            note = built.with_name(each.name.rpartition(".")[2] + ".failed")
            note.unlink(missing_ok=True)
            if each.name not in self.built:
                built.unlink(missing_ok=True)  # It is of older sources.
            if reason := self.reasons.get(each.name):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(next((x for x in reason.splitlines() if "error" in x), reason).strip(), "utf-8")

    def build_extension(self, ext: Extension) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            terminal = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                self.build_library(ext) if ext.name.endswith("_library") else super().build_extension(ext)
                self.built.add(ext.name)
            except Exception as error:
                log.seek(0)
                self.reasons[ext.name] = f"{log.read()}\n{error}"
                raise
            finally:
                os.dup2(terminal, 2)
                os.close(terminal)
                log.seek(0)
                sys.stderr.write(log.read())

    def build_library(self, ext: Extension) -> None:
        """It is no Python module. ctypes loads it, and `make sdk` gives the same file to C programs."""
        out = Path(self.get_ext_fullpath(ext.name))
        sources = [file for pattern in ("*.h", "*.cpp", "build.py") for file in Path("runtime").rglob(pattern)]
        if not self.force and out.exists() and all(file.stat().st_mtime < out.stat().st_mtime for file in sources):
            return
        try:
            left_out = LIBRARY["build"](out, shlex.split(os.getenv("CXXFLAGS", "")))
        except LIBRARY["NotCompiled"] as error:
            raise CompileError(str(error)) from None
        self.reasons[ext.name] = "\n".join(left_out.values())


def extension(name: str, source: str, contract: str = "off") -> Extension:
    package = name.partition(".")[0]
    return Extension(
        f"graphkiln.{name}",
        [f"{package}/{source}"],
        depends=sorted(map(str, Path(package).rglob("*.h"))),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=[*LIBRARY["FLAGS"], f"-ffp-contract={contract}"],
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,  # Without a compiler, the NumPy encoder and the other backends still work.
    )


setup(
    ext_modules=[
        extension("runtime._library", "library/api.cpp"),
        extension("runtime.tasks.graphs._host", "tasks/graphs/host/module.cpp"),
        extension("runtime.backends.native.cuda._call", "backends/native/cuda/call/module.cpp"),
        extension("train.networks.ppgn.joined._kernels", "networks/ppgn/joined/kernels.cpp", contract="fast"),
    ],
    cmdclass={"build_ext": BuildAndTell},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

"""Compiles the kernels of native-cpu, the call of native-cuda and the encoder of graphs. See also pyproject.toml."""

import os
import platform
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("runtime/backends/native/cpu/kernels")
CALL = Path("runtime/backends/native/cuda/call")
HOST = Path("runtime/tasks/graphs/host")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BF16 = [*AVX512, "-mavx512vnni", "-mavx512bf16"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512bf16": BF16, "amx": [*BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8"]}


class BuildAndTell(build_ext):
    """pip hides a build's output. So in the place of an extension that fails, a file NAME.failed says why."""

    def run(self) -> None:
        self.reasons: dict[str, str] = {}
        super().run()
        for each in self.extensions:
            built = Path(self.get_ext_fullpath(each.name))
            note = built.with_name(each.name.rpartition(".")[2] + ".failed")
            note.unlink(missing_ok=True)
            if each.name in self.reasons:
                built.unlink(missing_ok=True)  # It is of older sources.
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(self.reasons[each.name], encoding="utf-8")

    def build_extension(self, ext: Extension) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            terminal = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                super().build_extension(ext)
            except Exception as error:
                log.seek(0)
                self.reasons[ext.name] = next((line for line in log if "error" in line), str(error)).strip()
                raise
            finally:
                os.dup2(terminal, 2)
                os.close(terminal)
                log.seek(0)
                sys.stderr.write(log.read())


def extension(name: str, source: Path, flags: list[str]) -> Extension:
    return Extension(
        f"graphkiln.runtime.{name}",
        [str(source)],
        include_dirs=[str(HOST)],
        depends=sorted(map(str, [*source.parent.glob("*.h"), *HOST.glob("*.h")])),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=FLAGS + flags,
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,  # Without a compiler, the NumPy encoder and the other backends still work.
    )


variants = {"portable": []} | (X86 if (sys.platform, platform.machine()) == ("linux", "x86_64") else {})
setup(
    ext_modules=[
        extension("tasks.graphs._host", HOST / "module.cpp", ["-ffp-contract=off"]),
        extension("backends.native.cuda._call", CALL / "module.cpp", ["-ffp-contract=off"]),
        *(
            extension(f"backends.native.cpu._{name}", KERNELS / "machine.cpp", ["-ffp-contract=fast", *flags])
            for name, flags in variants.items()
        ),
    ],
    cmdclass={"build_ext": BuildAndTell},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

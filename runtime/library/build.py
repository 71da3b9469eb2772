"""Compiles libgraphkiln, with the kernels for every instruction set. It needs only Python and a C++17 compiler.

python runtime/library/build.py OUT [--only SET]... [-- FLAGS]
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
KERNELS = HERE.parent / "backends/native/cpu/kernels/kernels.cpp"
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi", f"-I{HERE.parent}"]
_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_BF16 = [*_AVX512, "-mavx512vnni", "-mavx512bf16"]
# Each set includes those before it, and they are linked in this order. The linker keeps the first copy of a template,
# so no code ever calls a copy that needs newer instructions than its own.
_X86 = {
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512bf16": _BF16,
    "amx": [*_BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8"],
}
SETS: dict[str, list[str]] = {"portable": []} | (
    _X86 if (sys.platform, platform.machine()) == ("linux", "x86_64") else {}
)


class NotCompiled(Exception):
    pass


def build(out: Path, more: Sequence[str] = (), only: Collection[str] = ()) -> dict[str, str]:
    """Write the library to `out`. Sets that the compiler cannot build are left out; returns the error of each."""
    with tempfile.TemporaryDirectory() as folder:
        sources = {source.stem: [source, "-ffp-contract=off"] for source in sorted(HERE.glob("*.cpp"))}
        sets = (name for name in SETS if not only or name in (*only, "portable"))
        sources |= {name: [KERNELS, "-ffp-contract=fast", f"-DNAME={name}", *SETS[name]] for name in sets}

        def compile_one(name: str) -> str:
            return _run(*FLAGS, "-fPIC", *sources[name], *more, "-c", "-o", f"{folder}/{name}.o")

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            errors = {name: text for name, text in zip(sources, pool.map(compile_one, sources), strict=True) if text}
        if needed := [text for name, text in errors.items() if name not in _X86]:
            raise NotCompiled(needed[0])
        # Export only gk_*. Otherwise a program might pick up our AVX-512 copy of a standard template.
        (exports := Path(folder, "exports")).write_text("{ global: gk_*; local: *; };")
        linux = ["-Wl,-soname,libgraphkiln.so.1", f"-Wl,--version-script={exports}", "-ldl"]
        system = linux if sys.platform == "linux" else ["-Wl,-install_name,@rpath/libgraphkiln.so.1"]
        objects, draft = [f"{folder}/{name}.o" for name in sources if name not in errors], out.with_suffix(".new")
        out.parent.mkdir(parents=True, exist_ok=True)
        if error := _run("-shared", "-pthread", *objects, *more, *system, "-o", draft):
            raise NotCompiled(error)
    draft.replace(out)  # A process that has the old one loaded goes on with it.
    return errors


def _run(*arguments: object) -> str:
    """The compiler's errors, if it fails."""
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *map(str, arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"error: {command[0]}: {error.strerror}"
    return (done.stderr or f"error: {command[0]} ended with {done.returncode}") if done.returncode else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the library file to write")
    parser.add_argument("flags", nargs="*", help="more flags for the compiler, after --")
    parser.add_argument("--only", action="append", default=[], choices=SETS, help="skip the other x86 sets")
    given = parser.parse_intermixed_args()
    try:
        sys.exit("\n".join(build(given.out, given.flags, given.only).values()) or None)
    except NotCompiled as failure:
        sys.exit(str(failure))

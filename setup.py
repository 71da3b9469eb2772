"""Compiles the kernels of the backend native-cpu. All else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("runtime/native/kernels")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"]}

setup(
    ext_modules=[
        Extension(
            f"graphkiln.runtime.native._{name}",
            [str(KERNELS / "machine.cpp")],
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # Without a compiler, the other backends still work.
        )
        for name, flags in ({"portable": []} | (X86 if platform.machine() == "x86_64" else {})).items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

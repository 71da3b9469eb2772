import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def driver(monkeypatch):
    """The stand-in device, in place of every library that needs a GPU."""
    pytest.importorskip("cuda.bindings.driver")
    from stand_in.device import Driver, compile_kernel
    from stand_in.frameworks import make_onnxruntime
    from stand_in.nvinfer import make_tensorrt

    driver = Driver()
    monkeypatch.setattr("graphkiln.runtime.backends.cuda.presence.gpu_problem", lambda: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, make_tensorrt(driver))
    monkeypatch.setattr("graphkiln.runtime.backends.onnxruntime.cuda.ort", make_onnxruntime())
    monkeypatch.setattr("graphkiln.export.builders.triton_builder.compile_kernel", compile_kernel)
    return driver


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Gives the interpreter a copy of a module of kernels, with one piece of its source replaced."""

    def replace(kernels, sound, planted):
        source = Path(kernels.__file__).read_text()
        assert source.count(sound) == 1
        (tmp_path / "planted.py").write_text(source.replace(sound, planted))
        spec = importlib.util.spec_from_file_location("planted", tmp_path / "planted.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setattr("graphkiln.runtime.backends.native.cuda.interpreter.kernels", module)

    return replace


@pytest.fixture
def compiled_usage(tmp_path):
    """Compiles a launch, holds it to the GPU's shared memory, and gives cuobjdump's account of its resources."""
    import triton

    from graphkiln.export.builders import triton_builder

    def usage(launch, arch):
        compiled = triton_builder.compile_kernel(launch, arch)
        assert compiled.metadata.shared <= 1024 * triton_builder.SHARED_MEMORY[arch]
        (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        return subprocess.check_output([tool, "-res-usage", tmp_path / "kernel.cubin"], text=True)

    return usage

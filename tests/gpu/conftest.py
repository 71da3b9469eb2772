import sys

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

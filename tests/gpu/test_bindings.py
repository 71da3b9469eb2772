"""Every name that graphkiln takes from NVIDIA's libraries exists in the real bindings."""

import ast
import json
import os
import re
import subprocess
import sys

import onnxruntime
import pytest

from stand_in import frameworks
from support import ROOT

TENSORRT_SOURCES = [
    "runtime/backends/tensorrt/runner.py",
    "runtime/backends/tensorrt/library.py",
    "export/engines/tensorrt_builder.py",
]
DRIVER_SOURCES = [
    "runtime/backends/cuda/driver.py",
    "runtime/backends/cuda/lane.py",
    "runtime/backends/native/cuda/device.py",
]
# The variables through which those files reach the libraries, and what each is in the bindings.
TENSORRT_NAMES = {
    "trt": "",
    "builder": "Builder",
    "config": "IBuilderConfig",
    "parser": "OnnxParser",
    "_runtime": "Runtime",
    "engine": "ICudaEngine",
    "context": "IExecutionContext",
    "rtx_config": "IRuntimeConfig",
    "_cache": "IRuntimeCache",
}
ONLY_RTX = {
    "BuilderFlag.REQUIRE_USER_ALLOCATION",
    *(f"IRuntimeCache.{name}" for name in ("serialize", "deserialize")),
    *(f"IRuntimeConfig.{name}_runtime_cache" for name in ("create", "set")),
}
FIND_MISSING = """
import json, operator, sys
module = __import__(sys.argv[1])
def has(name):
    try:
        return operator.attrgetter(name)(module) is not None
    except AttributeError:
        return False
print(json.dumps([module.__version__, [name for name in sys.argv[2:] if not has(name)]]))
"""


def nodes(files):
    return [node for file in files for node in ast.walk(ast.parse((ROOT / file).read_text()))]


def names_used(files, variables):
    found = set()
    for node in nodes(files):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            parts = text.split(".")
            found |= {
                ".".join([variables[p], *parts[k + 1 :]]).strip(".") for k, p in enumerate(parts[:-1]) if p in variables
            }
    return found - {"ILogger.__init__"}


@pytest.mark.parametrize(
    ("module", "version"), [("tensorrt_bindings", "10.16"), ("tensorrt_bindings", "11"), ("tensorrt_rtx", "1")]
)
def test_every_tensorrt_name_exists(module, version, tmp_path):
    environment = dict(os.environ)
    if module == "tensorrt_rtx":
        pytest.importorskip(module)
    else:
        folder = ROOT / "build/bindings" / version
        if not folder.exists() and not os.environ.get("CI"):
            pytest.skip("needs TensorRT's bindings: run `make bindings`")
        # The bindings import against empty libraries, as long as nothing is called.
        listed = subprocess.check_output(["nm", "-Du", folder / module / "tensorrt.so"], text=True)
        symbols = [name for name in re.findall(r" U (\w+)$", listed, re.MULTILINE) if "Py" not in name]
        (tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}" for name in symbols))
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            library = tmp_path / f"lib{name}.so.{version[:2]}"
            subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "empty.c", "-o", library], check=True)
        environment |= {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(tmp_path)}

    names = names_used(TENSORRT_SOURCES, TENSORRT_NAMES) | {"ITimingCache.serialize", "Builder.no_such_name"}
    assert {"IExecutionContext.execute_async_v3", "BuilderFlag.TF32", "ICudaEngine.device_memory_size_v2"} < names
    done = subprocess.run([sys.executable, "-c", FIND_MISSING, module, *names], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    found, missing = json.loads(done.stdout)
    assert found.startswith(version + ".")
    assert set(missing) - (ONLY_RTX if module != "tensorrt_rtx" else set()) == {"Builder.no_such_name"}


def test_every_cuda_name_exists_and_gets_its_number_of_arguments():
    driver = pytest.importorskip("cuda.bindings.driver")
    names = names_used(DRIVER_SOURCES, {"api": "", "names": "CUdevice_attribute"})
    assert len(names) > 20
    for name in names:
        eval(name, vars(driver))
    for node in nodes(DRIVER_SOURCES):
        functions = (
            [k for k, arg in enumerate(getattr(node, "args", ())) if "api.cu" in ast.unparse(arg)]
            if isinstance(node, ast.Call)
            else []
        )
        if functions and isinstance(function := node.args[functions[0]], ast.Attribute):
            [parameters] = re.findall(r"\((.*)\)", getattr(driver, function.attr).__doc__.splitlines()[0])
            assert len(node.args) - functions[0] - 1 == len(re.findall(r"[^,]+", parameters)), function.attr


def test_the_stand_in_for_onnxruntime_has_only_its_real_names():
    for ours in (frameworks.OrtValue, frameworks.IOBinding, frameworks.InferenceSession):
        assert {name for name in vars(ours) if name[0] != "_"} <= set(dir(getattr(onnxruntime, ours.__name__)))
    assert set(vars(frameworks.make_onnxruntime())) <= set(dir(onnxruntime))

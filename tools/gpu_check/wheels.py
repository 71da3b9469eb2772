"""`make gpu-wheels`: gathers the packages that the check needs beyond PyTorch's own, for a machine with no network."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

NEEDED = "msgspec", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript", "safetensors", "setuptools"
_FOLDER = Path("wheels")
_HERE = "{}.{}".format(*sys.version_info)
_GLIBC = range(17, 29)  # PyTorch itself needs 2.28.


def gather(names: list[str], python: str, machine: str) -> int:
    """Download the named packages alone. With no names, download all of NEEDED and their dependencies."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    listed = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    versions = {re.split("[<>=;]", each)[0]: each.partition(";")[0] for each in listed}
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={each}_{machine}" for each in platforms] + ["--no-deps"] * bool(names)
    with tempfile.TemporaryDirectory() as new:
        if status := subprocess.call([*command, f"--dest={new}", *(versions.get(x, x) for x in names or NEEDED)]):
            return status
        (folder := _FOLDER / f"{python}-{machine}").mkdir(parents=True, exist_ok=True)
        for wheel in Path(new).iterdir():
            for other_version in folder.glob(f"{_package(wheel)}-*"):
                other_version.unlink()
            shutil.move(wheel, folder)
    sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
    print(f"{folder} holds {len(sizes)} of them, {sum(sizes) / 1e6:.1f} MB; copy it with the checkout")
    return 0


def unpack_missing(site: Path) -> list[str]:
    """Unpack into `site` the packages that this Python lacks, without pip. Installed packages are not hidden."""
    shutil.rmtree(site, ignore_errors=True)
    wheels = [each for each in sorted(_FOLDER.glob(f"{_HERE}-{platform.machine()}/*.whl")) if _lacks(_package(each))]
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return list(map(_package, wheels))


def missing() -> str | None:
    """What is not installed, with the remedy."""
    if _lacks("torch"):
        return "it needs a CUDA build of PyTorch; install one, and graphkiln[train]"
    if names := [name for name in NEEDED if _lacks(name)]:
        remedy = f"install graphkiln[train], or run make gpu-wheels ARGS='--python {_HERE}' where there is a network"
        return f"it needs {', '.join(names)}; {remedy}"
    return None


def _package(wheel: Path) -> str:
    return wheel.name.partition("-")[0]


def _lacks(name: str) -> bool:
    """onnxruntime-gpu holds the same module as onnxruntime."""
    return not any(found for each in (name, f"{name}-gpu") for found in metadata.distributions(name=each))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="download only these packages, without their dependencies; by default all that the check needs",
    )
    parser.add_argument("--python", default=_HERE, help="the version of Python on the GPU machine, such as 3.12")
    parser.add_argument(
        "--machine", default="x86_64", choices=["x86_64", "aarch64"], help="the GPU machine's kind of CPU"
    )
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", arguments.python):
        parser.error(f"--python is {arguments.python}, but must be like 3.12, and at least 3.11")
    sys.exit(gather(arguments.names, arguments.python, arguments.machine))

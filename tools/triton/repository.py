"""A bundle as a model in a Triton Inference Server repository."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphkiln.runtime.backends import BACKENDS
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.schema import unknown
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.manifest import write_manifest

BUNDLE = "bundle"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_SCRIPT = """from graphkiln.tools import triton_model


class TritonPythonModel(triton_model.Served):
    pass
"""


@dataclass(frozen=True)
class Serving:
    """The arguments of `load`. They stand among the configuration's parameters, where an operator can change them."""

    backend: str
    precision: str | None
    threads: int | None


def write_model(
    path: Path, repository: Path, name: str, serving: Serving, max_batch: int, max_delay_us: int, *, force: bool
) -> Path:
    """None of the user's text enters the configuration: the server takes the name from the folder."""
    bundle, name = open_bundle(path), name or path.resolve().name.removesuffix(".kiln")
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} is no name for a Triton model; give --name of letters, digits, _, . and -")
    if serving.backend not in ("auto", *BACKENDS):
        raise unknown("backend", serving.backend, ["auto", *BACKENDS])
    if repository.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{repository} is inside the bundle; choose another path")
    bundle.choose_precision(serving.precision)
    outputs = [("answer", "TYPE_STRING", [1])]
    if not (codec := bundle.codec).output.varies:
        outputs.append(("output", "TYPE_FP64", list(codec.results(np.zeros(codec.output.shape({}))).shape)))
    lines = [
        'backend: "python"',
        f"max_batch_size: {max_batch}",
        'input { name: "item" data_type: TYPE_STRING dims: [1] }',
        *(f'output {{ name: "{key}" data_type: {kind} dims: {dims} }}' for key, kind, dims in outputs),
        f"dynamic_batching {{ max_queue_delay_microseconds: {max_delay_us} }}",
        "instance_group { count: 1 kind: KIND_CPU }  # Items arrive on the host; graphkiln itself takes the GPU.",
        *(f'parameters {{ key: "{key}" value {{ string_value: "{v or ""}" }} }}' for key, v in vars(serving).items()),
    ]
    check_target(repository / name, force=force, folder=True, inputs=[path])
    with publish(repository / name, force=force, folder=True) as folder:
        shutil.copytree(path, folder / "1" / BUNDLE, copy_function=shutil.copyfile)
        (folder / "1" / "model.py").write_text(_SCRIPT)
        (folder / "config.pbtxt").write_text("\n".join(lines) + "\n")
        write_manifest(folder, "triton model", serving)
    return repository / name

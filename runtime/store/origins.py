"""Where each array in a bundle's files comes from.

origins.json stores an `Origins`. Its `origins` list the steps, each after its operands. Its `files` map each array of
each file to a position in that list. parity/weights.py repeats the steps and compares the results.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.bundle import CHECKPOINT
from graphkiln.runtime.store.manifest import NAME, WEIGHTS

SOURCE = f"{CHECKPOINT}/{WEIGHTS}"
SINGLE_FILE = "the ONNX file"  # What a single ONNX file is called in the origins that it carries.


@dataclass(frozen=True)
class Origin:
    """How one array is made: by a step of program/steps.py, from earlier origins reshaped to `shapes`.

    Three more steps have only `settings`, and no operands:

    weight:  the array of that `name`. It is the checkpoint's, or if the name has a "#", a stored program's.
    values:  a few `numbers`, such as a factor.
    hash:    an array that no steps give, by its `digest`.
    """

    step: str
    settings: dict[str, Any] = field(default_factory=dict)
    operands: tuple[int, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Held:
    """What one file holds."""

    arrays: dict[str, int]  # For each array, the position of its origin.
    structure: str  # The hash of all but the arrays' values.


@dataclass(frozen=True)
class Origins:
    origins: tuple[Origin, ...]
    files: dict[str, Held]


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]
    structure: str


class Reader:
    """Reads a file's arrays and structure. A weights file that several ONNX files share is read only once."""

    def __init__(self) -> None:
        self._bytes, self._shared, self._known = cache(Path.read_bytes), cache(self._part), cache(self._read)

    def __call__(self, file: Path) -> Contents:
        return self._known(file)

    def _read(self, file: Path) -> Contents:
        import safetensors.numpy

        if file.suffix == ".json":  # In a manifest, only the codec affects the answers.
            value = json.loads(file.read_bytes())
            arrays, rest = dict[str, np.ndarray](), json.dumps(value["codec"] if file.name == NAME else value).encode()
        else:
            arrays, rest = (
                (safetensors.numpy.load_file(file), b"") if file.suffix == ".safetensors" else self._onnx(file)
            )
        shapes = repr(sorted((name, array.shape) for name, array in arrays.items()))
        return Contents(arrays, hashlib.sha256(rest + shapes.encode()).hexdigest()[:32])

    def _onnx(self, file: Path) -> tuple[dict[str, np.ndarray], bytes]:
        import onnx

        model, arrays = onnx.load(file, "protobuf", load_external_data=False), {}
        for tensor in model.graph.initializer:
            if onnx.external_data_helper.uses_external_data(tensor):
                where = onnx.external_data_helper.ExternalDataInfo(tensor)
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                beside = file.with_name(where.location)
                arrays[tensor.name] = self._shared(beside, where.offset or 0, dtype, (*tensor.dims,))
            else:
                arrays[tensor.name] = onnx.numpy_helper.to_array(tensor)
        parts = *model.opset_import, *model.graph.input, *model.graph.node, *model.graph.output
        return arrays, b"".join(part.SerializeToString(deterministic=True) for part in parts)

    def _part(self, file: Path, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        if offset + dtype.itemsize * np.prod(shape) > len(data := self._bytes(file)):
            raise InputError(f"{file} is too short; export it again")
        return np.ndarray(shape, dtype, data, offset)


def named_arrays(bundle: Path, read: Reader) -> dict[str, np.ndarray]:
    """The arrays that a "weight" origin may name: the checkpoint's, and the stored programs'."""
    files = sorted(bundle.glob("program/*.safetensors"))
    own = {f"program/{file.name}{name}": x for file in files for name, x in read(file).arrays.items()}
    return read(bundle / SOURCE).arrays | own

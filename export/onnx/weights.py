"""Writes ONNX files whose weights lie, once each, in one shared file beside them."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from graphkiln.runtime.program.steps import digest
from graphkiln.runtime.store.bundle import SHARED_WEIGHTS

_ALIGNMENT = 64
# Smaller tensors stay in each file. Among them are the shapes, which ONNX tools read without the weights.
_LEAST_BYTES = 256


class SharedWeights:
    def __init__(self, bundle: Path) -> None:
        self._file = bundle / SHARED_WEIGHTS
        self._offsets: dict[str, int] = {}
        self._file.parent.mkdir()
        self._file.touch()

    def save(self, model: ir.Model, file: Path) -> None:
        """Write `model`, whose initializers then refer to the shared file."""
        for name, value in model.graph.initializers.items():
            tensor = value.const_value
            if tensor is not None and tensor.nbytes >= _LEAST_BYTES:
                offset = self._store(tensor.numpy())
                value.const_value = ir.ExternalTensor(
                    self._file.name,
                    offset,
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=name,
                )
        file.write_bytes(ir.to_proto(model).SerializeToString())
        onnx.checker.check_model(file)

    def _store(self, array: np.ndarray) -> int:
        if (key := digest(array)) not in self._offsets:
            with self._file.open("ab") as stream:
                self._offsets[key] = stream.tell()
                stream.write(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT))
        return self._offsets[key]

"""What runs inside Triton's Python backend. Existing model repositories import `Served`, so keep its name."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from graphkiln.runtime.errors import BackendUnavailable, GraphkilnError, InputError
from graphkiln.runtime.model import Model, attempts
from graphkiln.runtime.parity.serving import open_backend
from graphkiln.runtime.readers.text.records import Record, attempt
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.watch import Watch
from graphkiln.tools.answers import answer_of
from graphkiln.tools.formatting import shown
from graphkiln.tools.triton.repository import BUNDLE


class Served:
    def initialize(self, arguments: dict[str, str]) -> None:
        _require_sound_tensors()
        parameters = json.loads(arguments["model_config"])["parameters"]
        backend, precision, threads = (parameters[key]["string_value"] for key in ("backend", "precision", "threads"))
        bundle = open_bundle(Path(arguments["model_repository"], arguments["model_version"], BUNDLE))
        self.codec, self.watch = bundle.codec, Watch(bundle.codec)
        self.model = Model(open_backend(bundle, backend, precision or None, int(threads) if threads else None))
        self.model.warmup()
        triton.Logger.log_info(f"graphkiln serves from {self.model.backend} in {self.model.precision}")

    def execute(self, requests: list[Any]) -> list[Any]:
        """The items of all requests run together. A bad item fails its own request, and no other."""
        texts = [triton.get_input_tensor_by_name(request, "item").as_numpy().ravel() for request in requests]
        records = [Record(attempt(self._item, text), place=f"item {k}") for own in texts for k, text in enumerate(own)]
        for warning in self.watch.warnings([record.item for record in records]):
            triton.Logger.log_warn(shown(warning))
        found = attempts(self.model, records)
        return [self._response(list(islice(found, len(own)))) for own in texts]

    def finalize(self) -> None:
        self.model.close()

    def _item(self, text: bytes) -> Any:
        try:
            return self.codec.parse_item(text.decode())
        except UnicodeDecodeError:
            raise InputError("it is not UTF-8 text; send JSON") from None

    def _response(self, found: list[tuple[Record, Any]]) -> Any:
        for record, error in found:
            if isinstance(error, GraphkilnError):
                code = triton.TritonError.INVALID_ARG if isinstance(error, InputError) else triton.TritonError.INTERNAL
                return triton.InferenceResponse(error=triton.TritonError(shown(record.explain(error)), code))
        answers = [[json.dumps(answer_of(self.codec, r, outputs)).encode()] for r, outputs in found]
        tensors = [triton.Tensor("answer", np.array(answers, object))]
        if not self.codec.output.varies:
            tensors.append(triton.Tensor("output", self.codec.results(np.array([outputs for _, outputs in found]))))
        return triton.InferenceResponse(output_tensors=tensors)


def _require_sound_tensors() -> None:
    """A Python backend that was built for NumPy 1 starts under NumPy 2, and then garbles every array."""
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        return
    sent = triton.Tensor("sent", np.arange(3.0))
    if triton.Tensor.from_dlpack("received", sent.to_dlpack()).as_numpy().tolist() != [0, 1, 2]:
        raise BackendUnavailable(
            f"this Triton server's Python backend cannot work with NumPy {np.__version__}; "
            "in its Python, run pip install 'numpy<2'"
        )

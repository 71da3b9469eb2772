"""What runs inside Triton's Python backend. Repositories that releases have written import `Served` by name."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from graphkiln.runtime.backends import open_backend
from graphkiln.runtime.errors import GraphkilnError, InputError
from graphkiln.runtime.model import Model, attempts
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.text.records import Record, attempt
from graphkiln.tools.plain import plain
from graphkiln.tools.triton.repository import BUNDLE


class Served:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        backend, precision, threads = (parameters[key]["string_value"] for key in ("backend", "precision", "threads"))
        bundle = open_bundle(Path(arguments["model_repository"], arguments["model_version"], BUNDLE))
        self.codec = bundle.codec
        self.model = Model(open_backend(bundle, backend, precision or None, int(threads) if threads else None))
        self.model.warmup()
        triton.Logger.log_info(f"graphkiln serves from {self.model.backend} in {self.model.precision}")

    def execute(self, requests: list[Any]) -> list[Any]:
        """The items of all requests run together. A bad item fails its own request, and no other."""
        texts = [triton.get_input_tensor_by_name(request, "item").as_numpy().ravel() for request in requests]
        records = (Record(attempt(self._item, text), place=f"item {k}") for own in texts for k, text in enumerate(own))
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
                return triton.InferenceResponse(error=triton.TritonError(plain(record.explain(error)), code))
        answers = [[json.dumps(self.codec.answer(outputs) | self.codec.remarks(r)).encode()] for r, outputs in found]
        tensors = [triton.Tensor("answer", np.array(answers, object))]
        if not self.codec.output.varies:
            tensors.append(triton.Tensor("output", self.codec.results(np.array([outputs for _, outputs in found]))))
        return triton.InferenceResponse(output_tensors=tensors)

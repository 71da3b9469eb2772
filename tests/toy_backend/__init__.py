"""A whole backend in one folder: ONNX's own reference evaluator."""

import onnx
from onnx.reference import ReferenceEvaluator

from graphkiln.runtime.backends.static import StaticBackend


class Reference(StaticBackend):
    name = "reference"

    @classmethod
    def identify(cls):
        return onnx.__version__, "any CPU"

    def open(self, bucket):
        evaluator = ReferenceEvaluator(onnx.load(self.bundle.onnx_file(bucket, self.precision)))
        return lambda feeds: evaluator.run(None, feeds)[0]

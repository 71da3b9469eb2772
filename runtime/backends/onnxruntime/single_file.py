"""The file that `graphkiln onnx` writes, as a backend of its bundle, so that it can be verified."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.backends.base import Backend
from graphkiln.runtime.backends.onnxruntime.cpu import OnnxRuntimeCpu
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.store.bundle import OUTPUT, Bundle, taps
from graphkiln.runtime.store.golden import FP32_TOLERANCE, Case
from graphkiln.runtime.tasks.plain import Plain, PlainTensors, plain_form
from graphkiln.runtime.tasks.tensors import Tensors, corner, dims_of, pad

UNSCALED, SCALED = "unscaled", "plain.outputs"
_ROUNDING = 8 * np.finfo(np.float32).eps  # What scaling in float32 may lose, as a share of the largest term.


def described(bundle: Bundle, plain: Plain, precision: str) -> dict[str, Any]:
    """The file's metadata."""
    codec = bundle.codec
    found = {
        "task": codec.name,
        "precision": precision,
        "classes": getattr(codec, "classes", None),
        "targets": [{"name": target.name, "unit": target.unit} for target in getattr(codec, "targets", ())],
        "outputs": getattr(codec, "result_names", None),
        "members": getattr(codec, "members", 1),
        **plain.metadata,
        **bundle.hashes,
    }
    return {key: value for key, value in found.items() if value} | {"dims": plain.dims}


def holds(plain: Plain, item: Any) -> bool:
    codec, item = plain.codec, plain.codec.accept(item)
    dims = dims_of(next(iter(codec.forms.values())), codec.encode(item))
    return all(size <= plain.dims[axis] for axis, size in dims.items()) and bool(plain.arrays(item))


class SingleFileRunner(Backend):
    """The file, as another program would run it.

    Parity is held on the network's output before its scaling, since float32 cannot hold a large offset and a small
    spread together. The file's own output must then be what `predict` makes of that, to float32's rounding.
    """

    name = "onnxruntime-cpu"

    def __init__(self, bundle: Bundle, file: Path, threads: int | None = None) -> None:
        import onnx

        try:
            model = onnx.load_from_string(data := file.read_bytes())
            about = {entry.key: entry.value for entry in model.metadata_props}
            self.origins, precision, dims = about["origins"], *(json.loads(about[key]) for key in ("precision", "dims"))
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}; check the path") from None
        except Exception:
            raise InputError(
                f"{file} is not a file that this release of `graphkiln onnx` wrote; write it again"
            ) from None
        super().__init__(bundle, bundle.choose_precision(precision), threads)
        self.file, self.largest, self.rounding = file, dims, 0.0
        if about.get("task") != json.dumps(bundle.codec.name) or dims.keys() != bundle.largest.keys():
            raise InputError(
                f"{file} and {bundle.path} are not for the same task; give the bundle that it was written from"
            )
        self.plain = plain_form(bundle.codec, dims, bundle.manifest.smallest)
        shapes = {x.name: tuple(n.dim_value for n in x.type.tensor_type.shape.dim) for x in model.graph.input}
        self.batch = max((shape[0] for shape in shapes.values() if shape), default=1)
        if shapes != {name: (self.batch, *spec.shape(dims)) for name, spec in self.plain.layout.items()}:
            raise InputError(f"{file} takes other inputs than {bundle.path}; give the bundle that it was written from")
        wanted = {key: json.dumps(x, ensure_ascii=False) for key, x in described(bundle, self.plain, precision).items()}
        self.complaints = [
            f"its metadata has the {key} {about.get(key, 'null')[:200]}, but the bundle has {text[:200]}"
            for key, text in wanted.items()
            if about.get(key) != text and key not in bundle.hashes
        ]
        self.session = _session(file, data, precision, threads)

    def fitting(self, cases: Sequence[Case]) -> Sequence[Case]:
        """If the file is too small for every typical case, the corner cases stand in for those."""
        own = [case for case in cases if holds(self.plain, case.item)]
        return own if any(not case.edge for case in own) else [replace(case, edge=False) for case in own]

    @classmethod
    def identify(cls) -> tuple[str, str]:
        return OnnxRuntimeCpu.identify()

    def answer(self, items: Sequence[Any]) -> list[np.ndarray | InputError]:
        answers: list[np.ndarray | InputError] = []
        for start in range(0, len(items), self.batch):
            own = [self.codec.accept(item) for item in items[start : start + self.batch]]
            feeds = pad(self.plain.layout, [self.plain.arrays(item) or {} for item in own], self.plain.dims, self.batch)
            if isinstance(plain := self.plain, PlainTensors):
                outputs = self.session.run(list(plain.outputs), feeds)
                answers += [
                    plain.joined(rows, item.sizes).astype(float) for item, *rows in zip(own, *outputs, strict=False)
                ]
                continue
            outputs = self.session.run([OUTPUT, SCALED, UNSCALED], feeds)
            for item, results, output, raw in zip(own, *outputs, strict=False):
                answers.append(exact := self.codec.finish(item, self.encode(item)[1], raw))
                self._check_scaled(output[corner(exact.shape)], exact, self.codec.offset(item))
                self._check_results(results, output)
        return answers

    def _check_scaled(self, output: np.ndarray, exact: np.ndarray, offset: np.ndarray | float) -> None:
        spread, error = np.array(self.bundle.manifest.spread), np.abs(output - exact)[np.isfinite(exact)]
        allowed = (_ROUNDING * np.maximum(np.abs(exact), np.abs(offset)) + FP32_TOLERANCE * spread)[np.isfinite(exact)]
        if not (error <= allowed).all():
            self.complaints.append(f"the file's scaled output differs from predict's by {error.max():.3g}")
        self.rounding = max(self.rounding, float(np.nan_to_num(np.abs(output - exact) / spread).max()))

    def _check_results(self, results: np.ndarray, output: np.ndarray) -> None:
        exact = self.codec.results(output.astype(np.float64))
        allowed = _ROUNDING * max(np.abs(output).max(), np.abs(exact).max())
        if np.isfinite(allowed) and not (error := np.abs(results - exact).max()) <= allowed:
            self.complaints.append(f"the file's result differs from predict's by {error:.3g}")

    def run_encoded(self, items: Sequence[Tensors]) -> Sequence[np.ndarray]:
        raise NotImplementedError("the file has its own encoder")

    def warmup(self) -> None:
        return None


def _session(file: Path, data: bytes, precision: str, threads: int | None) -> Any:
    if precision in ("fp16", "bf16"):
        import onnx
        import onnx_ir as ir

        from graphkiln.runtime.backends.onnxruntime.emulation import emulated

        data = emulated(ir.from_proto(onnx.load_from_string(data)))
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads or 0
    try:
        return ort.InferenceSession(data + taps((SCALED, UNSCALED)), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"{file} has been changed since `graphkiln onnx` wrote it; write it again") from error

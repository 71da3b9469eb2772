"""A packed file as a backend. The C library chooses the device, and decides whether the file may serve."""

import ctypes
import math
import os
import re
import warnings
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from itertools import accumulate
from typing import Any

import numpy as np

from graphkiln.runtime.backends import require_threads
from graphkiln.runtime.backends.base import Backend, merged
from graphkiln.runtime.backends.cpu import cpu_name, usable_cores
from graphkiln.runtime.backends.cuda.presence import STAND_IN, gpu_problem
from graphkiln.runtime.backends.native.cpu.backend import NativeCpu
from graphkiln.runtime.backends.native.library import close_with, library
from graphkiln.runtime.backends.native.packed.file import PackedFile
from graphkiln.runtime.backends.native.packed.items import stored_item
from graphkiln.runtime.errors import CheckFailed, GraphkilnWarning, InputError
from graphkiln.runtime.program.document import dump_document
from graphkiln.runtime.readers.text.records import attempt

PACKED_BACKENDS = "native-cuda", "native-cpu"
_ITEMS_A_CALL = 256  # Ctrl-C is heeded in between.


class _Options(ctypes.Structure):
    _fields_ = [("backend", c_char_p), ("threads", c_int), ("verify", c_int)]


class _Description(ctypes.Structure):
    _fields_ = [
        ("takes", c_int),
        *((name, c_char_p) for name in ("task", "precision", "backend", "device", "passed_over")),
        ("outputs", c_size_t),
        ("output_names", c_void_p),
        ("output_axes", c_int),
        ("inputs", c_size_t),
        ("input_names", c_void_p),
        ("json", c_char_p),
    ]


class _Model:
    def __init__(self, file: PackedFile, options: _Options, *, to_verify: bool) -> None:
        self.handle, self.description = c_void_p(), _Description()
        open_it = library().gk_internal_open_unchecked if to_verify else library().gk_open
        open_it(os.fsencode(file.path), ctypes.byref(options), ctypes.byref(self.handle))
        close_with(self, library().gk_close, self.handle)
        library().gk_describe(self.handle, ctypes.byref(self.description))


class Packed(Backend):
    """With `to_verify`, the file opens without answering any golden case, even if it has failed before."""

    bundle: PackedFile

    def __init__(
        self, file: PackedFile, name: str, precision: str | None, threads: int | None, *, to_verify: bool = False
    ) -> None:
        require_threads(threads)
        super().__init__(file, file.choose_precision(precision), threads)
        self._options, self._to_verify = _Options(name.encode(), threads or usable_cores()), to_verify
        own = self._model.description
        self._options.backend, self.device = own.backend, own.device.decode()
        vars(self).update(name=own.backend.decode(), survives_fork=own.backend == b"native-cpu")
        self.emulated = self.device == STAND_IN
        if self.name == NativeCpu.name and (slower := NativeCpu.check_precision(self.precision)):
            warnings.warn(slower, GraphkilnWarning, stacklevel=2)
        if own.passed_over and not gpu_problem():
            warnings.warn(f"native-cuda is passed over: {own.passed_over.decode()}", GraphkilnWarning, stacklevel=2)

    @property
    def _model(self) -> _Model:
        return self.opened(None, lambda: _Model(self.bundle, self._options, to_verify=self._to_verify))

    def identify(self) -> tuple[str, str]:  # type: ignore[override]
        return (f"{self.device} kernels", cpu_name()) if self.name == "native-cpu" else ("packed kernels", self.device)

    def warmup(self) -> None:
        _ = self._model

    def answer(self, items: Sequence[Any]) -> list[np.ndarray | InputError]:
        self.require_open()
        stored = [
            item if isinstance(item, InputError) else attempt(lambda x: self.encode(self.codec.accept(x))[0], item)
            for item in items
        ]
        sound = [each for each in stored if not isinstance(each, InputError)]
        if not isinstance(found := attempt(self.run_encoded, sound), InputError):
            return merged(stored, found)
        return merged(stored, [attempt(lambda x: self.run_encoded([x])[0], each) for each in sound])

    def encode(self, item: Any) -> tuple[Any, dict[str, int]]:
        stored, sizes = stored_item(self.codec, item)
        return (stored, self.codec.output.shape(sizes)), sizes

    def run_encoded(self, items: Sequence[Any]) -> list[np.ndarray]:
        """The outputs are scaled already."""
        model, answers = self._model, list[np.ndarray]()
        for start in range(0, len(items), _ITEMS_A_CALL):
            stored, shapes = zip(*items[start : start + _ITEMS_A_CALL], strict=True)
            ends, document = list(accumulate(map(math.prod, shapes), initial=0)), dump_document(stored)
            out = np.empty(ends[-1])
            try:
                library().gk_internal_answer(model.handle, document, len(document), out.ctypes.data, out.size)
            except InputError as error:
                raise InputError(re.sub(r"^(item|word) \d+: ", "", str(error))) from None
            answers += [out[ends[k] : ends[k + 1]].reshape(shape) for k, shape in enumerate(shapes)]
        return answers

    def verified(self) -> tuple[np.ndarray, str]:
        """Each golden case's largest and mean error; and the complaint, if it has failed."""
        model, errors = self._model, np.empty((len(self.bundle.about.typical), 2))
        try:
            library().gk_internal_verify(model.handle, errors.ctypes.data, len(errors))
        except CheckFailed as error:
            return errors, str(error)
        return errors, ""

"""graphkiln.h through ctypes, as a C caller has it."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

import numpy as np

from graphkiln.runtime.backends.native.library import library

LIBRARY = ctypes.CDLL(library()._name)
LIBRARY.gk_error.restype = c_char_p
TYPES = {"float32": 0, "int64": 1, "int32": 2, "uint8": 3, "bool": 3}


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Options = struct(backend=c_char_p, threads=c_int, verify=c_int)
Description = struct(
    takes=c_int,
    **dict.fromkeys(["task", "precision", "backend", "device", "passed_over"], c_char_p),
    outputs=c_size_t,
    output_names=POINTER(c_char_p),
    output_axes=c_int,
    inputs=c_size_t,
    input_names=POINTER(c_char_p),
    json=c_char_p,
)
Rows = struct(values=c_void_p, width=c_size_t)
Labels = struct(numbers=c_void_p, names=c_void_p)
Graph = struct(
    **{"num_nodes": c_size_t, "num_edges": c_size_t, "edges": c_void_p, "node_labels": Labels, "edge_labels": Labels},
    **dict.fromkeys(["node_features", "edge_features", "positions"], Rows),
)
Factors = struct(type=c_char_p, count=c_size_t, arities=c_void_p, variables=c_void_p, features=Rows, edge_features=Rows)
FactorGraph = struct(num_variables=c_size_t, num_types=c_size_t, factors=POINTER(Factors), variable_features=Rows)
Tensor = struct(data=c_void_p, type=c_int, dimensions=c_size_t, shape=c_size_t * 8, room=c_size_t)


class Failed(Exception):
    """Its text is the status and the message."""


def call(name, *arguments):
    if status := getattr(LIBRARY, name)(*(c_size_t(x) if isinstance(x, int) else x for x in arguments)):
        raise Failed(f"{status}: {LIBRARY.gk_error().decode(errors='replace')}")


class Model:
    def __init__(self, path, backend=None, threads=0, verify=0):
        self.handle, self.about, self._held = c_void_p(), Description(), []
        options = Options(backend and backend.encode(), threads, verify)
        call("gk_open", os.fsencode(path), ctypes.byref(options), ctypes.byref(self.handle))
        call("gk_describe", self.handle, ctypes.byref(self.about))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        LIBRARY.gk_close(self.handle)

    def verify(self):
        call("gk_verify", self.handle)

    def graphs(self, graphs, room=10_000):
        """Each is a dictionary of `Graph`'s arguments, as a caller has them: unsorted, and unchecked."""
        structs = [
            Graph(
                g["num_nodes"],
                len(g.get("edges", ())),
                self._pointer(g.get("edges"), np.int32),
                *(self._labels(g.get(f"{part}_labels")) for part in ("node", "edge")),
                *(self._rows(g.get(part)) for part in ("node_features", "edge_features", "positions")),
            )
            for g in graphs
        ]
        return self._rows_from("gk_predict_graphs", (Graph * len(structs))(*structs), room)

    def factor_graphs(self, graphs, room=10_000):
        """Each is a dictionary of `FactorGraph`'s arguments."""

        def factors(name, scopes, features=None, edge_features=None):
            lists = [len(x) for x in scopes], [i for scope in scopes for i in scope]
            rows = features, edge_features and [row for own in edge_features for row in own]
            return Factors(
                name.encode(), len(scopes), *(self._pointer(x, np.int32) for x in lists), *map(self._rows, rows)
            )

        def graph(num_variables, variable_features=None, **parts):
            own = [factors(name, **each) for name, each in parts["factors"].items()]
            return FactorGraph(num_variables, len(own), (Factors * len(own))(*own), self._rows(variable_features))

        structs = [graph(**each) for each in graphs]
        return self._rows_from("gk_predict_factor_graphs", (FactorGraph * len(structs))(*structs), room)

    def decode(self, llr):
        llr = np.array(llr, np.float32, ndmin=2)
        posterior, flags = np.empty_like(llr), np.empty(len(llr), np.uint8)
        call("gk_decode", self.handle, llr.ctypes, len(llr), posterior.ctypes, flags.ctypes)
        return posterior, flags

    def tensors(self, arrays, types, room=10_000):
        """`types` are those of the outputs. The structs that it fills are kept as `outputs`."""
        arrays, buffers = [np.array(x, order="C") for x in arrays], [np.zeros(room, kind) for kind in types]
        inputs = [Tensor(x.ctypes.data, TYPES.get(x.dtype.name, 99), x.ndim, x.shape) for x in arrays]
        own = [Tensor(x.ctypes.data, TYPES[x.dtype.name], room=room) for x in buffers]
        self.outputs = outputs = (Tensor * len(own))(*own)
        call("gk_predict_tensors", self.handle, (Tensor * len(inputs))(*inputs), len(inputs), outputs, len(own))
        shapes = [x.shape[: x.dimensions] for x in outputs]
        return [x[: np.prod(shape, dtype=int)].reshape(shape) for x, shape in zip(buffers, shapes, strict=True)]

    def _rows_from(self, function, structs, room):
        """All that it has written."""
        out = np.full(room + 1, np.nan)
        call(function, self.handle, structs, len(structs), out.ctypes, room)
        assert np.isnan(out[room])
        return out[~np.isnan(out)].reshape(-1, self.about.outputs)

    def _pointer(self, values, kind):
        self._held.append(array := np.array(values if values is not None else (), kind, order="C"))
        return array.ctypes.data if array.size else None

    def _rows(self, values):
        return Rows() if values is None else Rows(self._pointer(values, float), np.size(values) // max(1, len(values)))

    def _labels(self, values):
        if values is None or np.asarray(values).dtype.kind != "U":
            return Labels(self._pointer(values, np.int32))
        self._held.append(names := (c_char_p * len(values))(*(name.encode() for name in values)))
        return Labels(None, ctypes.addressof(names))

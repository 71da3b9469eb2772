"""What a call of native-cuda costs the host: it is timed on the stand-in driver, with the kernels switched off.

    make stand-in && PYTHONPATH=tests .venv/bin/python -m stand_in.time_the_host MUTAG.zip

The network is artifacts/mutag, and the graph is the first that has 18 nodes. Each figure is a median of interleaved
rounds. The stand-in's own calls are included, and a real driver's take longer.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from graphkiln.export import build, export
from graphkiln.runtime import Graph, load
from graphkiln.runtime.backends.onnxruntime.library import ort
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.train.checkpoint import read_checkpoint
from stand_in.driver import StandIn
from support import ROOT


def microseconds(work, calls):
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return 1e6 * (time.perf_counter() - started) / calls


def main(data, folder):
    driver = StandIn(ROOT / "build/stand-in/libcuda.so.1")
    checkpoint = read_checkpoint(ROOT / "artifacts/mutag")
    graphs = [record.item for record in checkpoint.task.examples(data, ReadOptions(), 0)]
    one, batch = next(graph for graph in graphs if graph.num_nodes == 18), 10 * graphs
    export(ROOT / "artifacts/mutag", graphs[::16], out=(bundle := folder / "mutag.kiln"), max_nodes=28, buckets=1)
    build(bundle, "native-cuda")
    driver.settings.runs_kernels = False
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    nothing = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "nothing", [x], [y])
    file = helper.make_model(nothing, opset_imports=[helper.make_opsetid("", 18)], ir_version=10).SerializeToString()
    (options := ort.SessionOptions()).intra_op_num_threads = 1
    empty, feeds = ort.InferenceSession(file, options, ["CPUExecutionProvider"]), {"x": np.zeros(1, np.float32)}
    with load(bundle, "native-cuda") as model:
        host = model._backend.host_path
        place, nowhere, answer = host.place, host.describe([]), np.empty((1, 2))
        works = {
            "an empty ONNX Runtime call": (lambda: empty.run(None, feeds), 1),
            "predict, for a Graph": (lambda: model.predict([one]), 1),
            "making the Graph, and predict": (lambda: model.predict([Graph(18, one.edges, one.node_labels)]), 1),
            "predict, for each graph of a batch": (lambda: model.predict(batch), len(batch)),
            "only encoding each": (lambda: [place(x, nowhere, None, 0, answer, 0) for x in batch], len(batch)),
        }
        rounds = [[microseconds(work, 2000 // size) / size for work, size in works.values()] for _ in range(31)]
    for name, each in zip(works, np.median(rounds, axis=0), strict=True):
        print(f"{each:6.1f} µs  {name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))

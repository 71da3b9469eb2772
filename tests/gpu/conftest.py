import ctypes
import gc
import sys

import numpy as np
import pytest

from graphkiln.export import export
from graphkiln.runtime.backends.cuda.presence import is_stand_in
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.train.checkpoint import Checkpoint, write_checkpoint
from graphkiln.train.tasks.decoding.objective import MixedData
from graphkiln.train.tasks.decoding.sum_product_task import SumProductTask
from support import random_classifier, random_graph, randomised


@pytest.fixture(scope="session")
def stand_in(libcuda):
    from stand_in.driver import StandIn

    loaded = StandIn(libcuda)
    loaded.plug_in()
    ours = is_stand_in() and hasattr(ctypes.CDLL("libcuda.so.1"), "stand_in_state")
    loaded.unplug()
    if not ours:
        pytest.skip("this process has loaded NVIDIA's own driver")
    return loaded


@pytest.fixture
def gpu(stand_in):
    """The stand-in driver, as an sm 90 with nothing allocated."""
    stand_in.plug_in()
    yield stand_in
    if stand_in.leaks():
        gc.collect()  # A model that was dropped unclosed must be freed while the GPU is there.
    stand_in.unplug()


@pytest.fixture
def driver(gpu, monkeypatch):
    """That, posing as a real sm 89; and stand-ins for every library above it."""
    from stand_in.frameworks import make_onnxruntime
    from stand_in.nvinfer import make_tensorrt

    gpu.pose_as_a_gpu((8, 9))
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, make_tensorrt(gpu))
    monkeypatch.setattr("graphkiln.runtime.backends.onnxruntime.cuda.ort", make_onnxruntime())
    return gpu


@pytest.fixture(scope="session")
def tiny_bundle(once):
    def make(out):
        graphs = [random_graph(rng, n) for rng in [np.random.default_rng(0)] for n in (3, 5, 5)]
        write_checkpoint(random_classifier(graphs, width=37, blocks=1, depth=1), out.with_suffix(""), force=False)
        export(out.with_suffix(""), graphs, out=out, buckets=1, max_nodes=6)

    return once("tiny-ppgn.kiln", make)


@pytest.fixture(scope="session")
def tiny_decoder(once):
    def make(out):
        task = SumProductTask(DecoderConfig(2, 4, 1), MixedData())
        write_checkpoint(Checkpoint(task, randomised(task.network())), out.with_suffix(""), force=False)
        export(
            out.with_suffix(""), [record.item for record in task.draw(2, np.random.default_rng(0))], out=out, batch=1
        )

    return once("tiny-decoder.kiln", make)

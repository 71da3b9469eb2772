"""native-cuda for a checkpoint, with no export, and with no more machine code than a test needs."""

from unittest.mock import patch

import numpy as np

from graphkiln.export.capture.raising import raise_program
from graphkiln.export.engines import triton_builder
from graphkiln.runtime.backends.native.cuda.backend import NativeCuda, open_program
from graphkiln.runtime.progress import silent
from graphkiln.runtime.store.engines import EngineKey
from graphkiln.runtime.tasks.graphs.codec import GraphCodec
from graphkiln.train.original import Original
from programs import as_a_bundle


def unexported(checkpoint, largest=None):
    task = checkpoint.task
    largest = largest or (task.largest({"nodes": 20}, None) if isinstance(task.codec, GraphCodec) else {})
    return as_a_bundle(raise_program(task, checkpoint.network), task.codec, largest)


def compiled(checkpoint, folder, precision="fp32", capacities=None, arch=90, largest=None):
    """Builds into the folder, and returns what opens the backend."""

    def only_those(*arguments):
        program = open_program(*arguments)
        program.capacities = capacities or program.capacities
        return program

    bundle = unexported(checkpoint, largest)
    with patch.object(triton_builder, "open_program", only_those):
        triton_builder.TritonBuilder(bundle, EngineKey("", "", f"sm_{arch}", precision, "")).build(
            folder, folder, silent
        )
    return lambda engines=folder: NativeCuda(bundle, precision, None, engines)


def assert_as_the_original(outputs, checkpoint, graphs, tolerance=1e-5):
    expected = np.array(list(map(Original(checkpoint), graphs)))
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=tolerance * np.abs(expected).max())

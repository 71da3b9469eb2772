"""native-cuda for a checkpoint, with no export, and with no more machine code than a test needs."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from graphkiln.export.builders import triton_builder
from graphkiln.runtime.backends.native.cuda.backend import NativeCuda, open_program
from graphkiln.runtime.progress import silent
from graphkiln.runtime.store.engines import EngineKey
from graphkiln.train.original import Original
from support import steps_of


def unexported(checkpoint, nodes=20):
    """All of a bundle that native-cuda reads."""
    network, task = steps_of(checkpoint), checkpoint.task
    largest = task.largest({"nodes": nodes}, None) if network.pools_a_graph else {}
    return SimpleNamespace(
        codec=task.codec,
        largest=largest,
        network=lambda: network,
        manifest=SimpleNamespace(buckets=()),
    )


def compiled(checkpoint, folder, precision="fp32", capacities=None, arch=90, nodes=20):
    """Builds into the folder, and returns what opens the backend."""

    def only_those(*arguments):
        program, every = open_program(*arguments)
        return program, capacities or every

    bundle = unexported(checkpoint, nodes)
    with patch.object(triton_builder, "open_program", only_those):
        triton_builder.TritonBuilder(bundle, EngineKey("", "", f"sm_{arch}", precision, "")).build(
            folder, folder, silent
        )
    return lambda engines=folder: NativeCuda(bundle, precision, None, engines)


def assert_as_the_original(outputs, checkpoint, graphs, tolerance=1e-5):
    expected = np.array(list(map(Original(checkpoint), graphs)))
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=tolerance * np.abs(expected).max())

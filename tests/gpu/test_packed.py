"""A packed file's kernels, launched by the library on the stand-in driver."""

import numpy as np
import pytest

from graphkiln.runtime import BackendUnavailable, GraphkilnWarning, load, verify
from graphkiln.runtime.store.bundle import open_bundle
from sdk.api import Failed, Model
from support import RELEASE

pytestmark = pytest.mark.slow

RING = {"num_nodes": 3, "edges": [(0, 1), (1, 2), (2, 0)], "node_labels": [0, 1, 1]}


@pytest.mark.parametrize("name", ["tiny_bundle", "tiny_decoder", "gin", "factor graphs"])
def test_it_passes_and_gives_the_bits_of_the_bundles_own_route(gpu, with_kernels, request, name):
    bundle = RELEASE / "factor-graph/model.kiln" if " " in name else request.getfixturevalue(name)
    file, items = with_kernels(bundle), [case.item for case in open_bundle(bundle).cases(3)]
    assert verify(file, "native-cuda").status == "emulated"
    with load(file, "native-cuda") as ours, load(bundle, "native-cuda", engine_dir=file.with_suffix("")) as theirs:
        for found, expected in zip(ours.predict(items), theirs.predict(items), strict=True):
            np.testing.assert_array_equal(found, expected)
    assert not gpu.leaks()


def test_the_default_is_the_gpu_where_it_can_serve_and_otherwise_says_why_not(gpu, with_kernels, tiny_bundle):
    file = with_kernels(tiny_bundle)
    with pytest.warns(GraphkilnWarning, match="the driver is the stand-in"):
        assert load(file).backend == "native-cpu"
    gpu.pose_as_a_gpu((8, 0))
    with Model(file) as model:
        assert (model.about.backend, b"--arch sm_80" in model.about.passed_over) == (b"native-cpu", True)
    with pytest.raises(BackendUnavailable, match="no kernels for this GPU"):
        load(file, "native-cuda")
    gpu.pose_as_a_gpu()
    with Model(file) as model:
        assert (model.about.backend, model.about.device) == (b"native-cuda", b"A GPU")
        first = model.graphs([RING])
        gpu.clear_log()
        np.testing.assert_array_equal(model.graphs([RING]), first)
        assert [call for call in gpu.calls if "Ctx" not in call] == ["cuGraphLaunch", "cuStreamSynchronize"]
    gpu.settings.runs_kernels = False
    with Model(file) as model:
        assert b"native-cuda answers golden cases wrongly" in model.about.passed_over
    assert not gpu.leaks()


def test_a_failure_of_any_call_to_the_driver_is_a_status_and_leaks_nothing(gpu, with_kernels, tiny_decoder):
    file = with_kernels(tiny_decoder)
    gpu.clear_log()
    with Model(file, "native-cuda"):
        calls = gpu.calls
    for number, name in enumerate(calls, start=1):
        if name not in ("cuCtxPopCurrent", "cuGraphDestroy"):  # These only tidy up.
            gpu.plug_in()
            gpu.settings.failing_call = number
            with pytest.raises(Failed, match=f"^3: .*({name} failed|sees no usable GPU)"):
                Model(file, "native-cuda")
            assert not gpu.leaks(), name

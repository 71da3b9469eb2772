import pytest

from graphkiln.export import build
from graphkiln.runtime import load, verify
from graphkiln.runtime.store.bundle import open_bundle
from support import fork_while_busy

pytestmark = pytest.mark.slow


def test_inductor_passes_parity_on_every_bucket_from_a_separate_engine_folder(bundle, tmp_path):
    before = sorted(bundle.rglob("*"))
    built = build(bundle, "inductor-cpu", engine_dir=tmp_path)
    assert built.parity.passed
    assert built.parity.buckets == len(open_bundle(bundle).manifest.buckets) >= 2
    assert verify(bundle, "inductor-cpu", engine_dir=tmp_path, threads=1).passed
    assert load(bundle, engine_dir=tmp_path).backend == max(built.speeds, key=built.speeds.get)
    assert set(built.speeds) == {"inductor-cpu", "native-cpu", "onnxruntime-cpu"}
    assert sorted(bundle.rglob("*")) == before
    forked = fork_while_busy(bundle, "inductor-cpu", tmp_path)
    assert (forked.returncode, forked.stdout) == (0, "refused, answered\n" * 4), forked.stderr

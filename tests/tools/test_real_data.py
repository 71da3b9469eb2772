"""The whole pipeline on the public data sets and codes."""

import numpy as np
import pytest

from graphkiln.runtime.readers.alist import read_alist
from graphkiln.train.tasks.decoding.channel import transmit
from support import real_data

pytestmark = pytest.mark.slow

GRAPH_SETS = {
    "benchmark/NCI1": 4110,
    "benchmark/IMDBBINARY": 1000,
    "tu/AIDS": 2000,
    "tu/BZR_MD": 306,
    "tu/ENZYMES": 600,
    "tu/IMDB-BINARY": 1000,
    "tu/MUTAG": 188,
    "tu/PTC_MR": 344,
}
CODES = [
    "96.3.963.A2",
    "96.3.963",
    "BCH_63_45",
    "CCSDS_64_128",
    "LDPC_N49_K24",
    "MACKAY_504_1008",
    "MACKAY_N96_K48",
    "WIFI_540_648",
    "WIMAX_288_576",
]


def pipeline(cli, folder, recipe, data, settings, items):
    changes = [part for setting in settings.split() for part in ("--set", setting)]
    for command in (
        ["train", recipe, "--data", data, "--out", folder / "c", "--set", "epochs=1", *changes],
        ["export", folder / "c", "--data", data, "--out", folder / "b", "--buckets", 4],
        ["verify", folder / "b"],
        ["predict", folder / "b", *items, "--out", folder / "out.npy"],
    ):
        result = cli(*command)
        assert result.status == 0, result.err
    return np.load(folder / "out.npy")


@pytest.mark.parametrize("name", GRAPH_SETS)
def test_a_graph_data_set_goes_through_the_pipeline(cli, tmp_path, name):
    data = real_data(f"graphs/{name}.zip")
    logits = pipeline(cli, tmp_path, "graph-classification", data, "width=4 blocks=1 depth=1 batch_size=64", [data])
    assert len(logits) == GRAPH_SETS[name]


@pytest.mark.parametrize("name", CODES)
def test_a_code_goes_through_the_pipeline(cli, tmp_path, name):
    data = real_data(f"ldpc/{name}.alist")
    sent, llr = transmit(read_alist(data), 5, 4, 0, np.random.default_rng(0))
    np.save(tmp_path / "llr.npy", llr)
    settings = "width=8 repeats=1 words_per_epoch=64 held_out_words=4"
    assert pipeline(cli, tmp_path, "ldpc", data, settings, [tmp_path / "llr.npy", "--llr"]).shape == sent.shape


@pytest.mark.parametrize("head", ["per_block_head", "mlp_head"])
def test_an_imported_checkpoint_gives_the_authors_logits(cli, tmp_path, head):
    mutag = real_data("graphs/benchmark/MUTAG.zip")
    assert cli("import", real_data(f"ppgn_reference/{head}.tar"), "--out", tmp_path / "c").status == 0
    assert cli("export", tmp_path / "c", "--data", mutag, "--out", tmp_path / "b", "--buckets", 4).status == 0
    assert cli("predict", tmp_path / "b", mutag, "--out", tmp_path / "logits.npy").status == 0
    theirs = np.loadtxt(real_data(f"ppgn_reference/{head}_mutag_logits.csv"), delimiter=",")
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), theirs, rtol=0, atol=1e-4)

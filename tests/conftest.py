"""An export takes some seconds, so the tests share one bundle for each network. Copy it before changing it."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch

from graphkiln.export import export
from graphkiln.tools.cli import main
from graphkiln.train import train
from graphkiln.train.checkpoint import write_checkpoint
from graphkiln.train.generated import write_graph_text
from support import HAMMING, labelled_records, random_classifier

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def graph_file(shared):
    write_graph_text(shared / "graphs.txt", labelled_records())
    return shared / "graphs.txt"


@pytest.fixture(scope="session")
def graph_checkpoint(shared):
    graphs = [record.item for record in labelled_records()]
    write_checkpoint(random_classifier(graphs, width=(48, 96), depth=1), shared / "ppgn", force=False)
    return shared / "ppgn"


@pytest.fixture(scope="session")
def graph_bundle(shared, graph_checkpoint, graph_file):
    export(graph_checkpoint, graph_file, out=shared / "ppgn.kiln", buckets=3, batch=4)
    return shared / "ppgn.kiln"


@pytest.fixture(scope="session")
def alist(shared):
    (shared / "hamming.alist").write_text(HAMMING)
    return shared / "hamming.alist"


@pytest.fixture(scope="session")
def decoder_checkpoint(shared, alist):
    settings = {"width": 8, "repeats": 2, "epochs": 2, "words_per_epoch": 640, "held_out_words": 50, "warmup_steps": 0}
    train("ldpc", alist, out=shared / "fgnn", settings=settings)
    return shared / "fgnn"


@pytest.fixture(scope="session")
def decoder_bundle(shared, decoder_checkpoint, alist):
    export(decoder_checkpoint, alist, out=shared / "fgnn.kiln", batch=4)
    return shared / "fgnn.kiln"


@pytest.fixture(params=["graph_bundle", "decoder_bundle"])
def bundle(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / folder.name)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *capfd.readouterr())

    return run

"""One run at a time trains into a path, and the others are refused before their first step."""

import errno
import fcntl
import os

import pytest

from graphkiln.runtime import InputError
from graphkiln.train import train
from graphkiln.train.tasks.graphs.cross_validation import cross_validate

TINY = {"width": 4, "blocks": 1, "epochs": 1}


def single(data, out, report, resume=False, force=False):
    return train("graph-classification", data, out=out, settings=TINY, resume=resume, force=force, report=report)


def folds(data, out, report, resume=False, force=False):
    return cross_validate("graph-classification", data, out, TINY, resume=resume, force=force, report=report)


def never(*progress):
    pytest.fail("it began to train")


@pytest.mark.parametrize("first", [single, folds])
@pytest.mark.parametrize("second", [single, folds])
def test_a_second_run_is_refused_while_the_first_trains(first, second, graph_file, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")

    def meanwhile(*progress):
        for name, flags in (("out", {}), ("out", {"resume": True}), ("link", {"force": True})):
            with pytest.raises(InputError, match=r"another run is training into|did not write"):
                second(graph_file, tmp_path / name, never, **flags)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        first(graph_file, tmp_path / "out", meanwhile)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("name", ["fold-9", "fold-9.partial"])
def test_a_late_fold_that_is_in_the_way_is_refused_before_the_first(name, graph_file, graph_checkpoint, copy, tmp_path):
    copy(graph_checkpoint).rename(tmp_path / name)
    with pytest.raises(InputError, match=name):
        folds(graph_file, tmp_path, never)


def test_folds_that_were_stopped_are_offered_resume(graph_file, graph_checkpoint, copy, tmp_path):
    for name in ("fold-1", "fold-2.partial"):
        copy(graph_checkpoint).rename(tmp_path / name)
    with pytest.raises(InputError, match="--resume"):
        folds(graph_file, tmp_path, never)


def test_the_file_that_a_killed_run_left_stops_no_other(graph_file, tmp_path):
    (tmp_path / ".out.lock").touch()
    single(graph_file, tmp_path / "out", lambda *progress: None)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_still_trains(number, graph_file, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    single(graph_file, tmp_path / "out", lambda *progress: None)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]

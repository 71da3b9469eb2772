import json
import os
import stat

import pytest

from graphkiln.runtime import InputError, load
from graphkiln.runtime.store.atomic import publish
from support import edit_manifest


@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
def test_every_damaged_file_is_refused_by_name(decoder_bundle, copy, damage):
    folder = copy(decoder_bundle)
    for file in [file for file in folder.rglob("*") if file.is_file()]:
        whole = file.read_bytes()
        if damage == "missing":
            file.unlink()
        else:
            file.write_bytes(whole[: len(whole) // 2] if damage == "truncated" else bytes([whole[0] ^ 1]) + whole[1:])
        with pytest.raises(InputError, match=file.name):
            load(folder)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99.*upgrade"),
        (lambda manifest: manifest["files"].update({"../outside": "0"}), "leaves the bundle"),
        (lambda manifest: manifest["buckets"][0].update(batch="1"), r"buckets\[0\].batch is '1'"),
        (lambda manifest: manifest["files"].pop("golden.jsonl.gz"), "no hash for golden"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(decoder_bundle, copy, change, message):
    folder = copy(decoder_bundle)
    edit_manifest(folder, change)
    with pytest.raises(InputError, match=message):
        load(folder)


def test_an_edited_manifest_is_refused_and_a_reformatted_one_is_not(graph_bundle, copy):
    file = copy(graph_bundle) / "manifest.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest, indent=4), newline="\r\n")
    load(file.parent).close()
    manifest["codec"]["classes"].reverse()
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"manifest\.json: it is altered"):
        load(file.parent)


def test_a_failed_write_leaves_the_old_output_and_no_litter(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), publish(tmp_path / "out", force=True, folder=False) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out", "old")]


def test_force_never_replaces_a_folder_of_the_users_own(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="did not write"), publish(tmp_path, force=True, folder=True):
        pass
    assert (tmp_path / "thesis.tex").exists()


@pytest.mark.parametrize("folder", [False, True])
def test_what_is_replaced_keeps_its_permissions(tmp_path, folder):
    def write(text):
        with publish(tmp_path / "out", force=True, folder=folder) as draft:
            (draft / "manifest.json" if folder else draft).write_text(text)

    write('{"format": "graphkiln bundle"}')
    modes = {"out": 0o710, "out/manifest.json": 0o600} if folder else {"out": 0o600}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    write("new")
    assert (tmp_path / list(modes)[-1]).read_text() == "new"
    assert {name: stat.S_IMODE((tmp_path / name).stat().st_mode) for name in modes} == modes


def test_predict_writes_into_a_pipe_and_leaves_it_one(cli, graph_bundle, graph_file, tmp_path):
    os.mkfifo(pipe := tmp_path / "answers.csv")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert cli("predict", graph_bundle, graph_file, "--out", pipe, "--force").status == 0
    assert os.read(reader, 1 << 16).decode() == cli("predict", graph_bundle, graph_file).out
    assert pipe.is_fifo()
    os.close(reader)

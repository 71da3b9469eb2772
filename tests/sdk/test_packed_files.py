"""`pack`; what Python does with its file; and what a file that is damaged, or that fails, may do."""

import os
import pickle
import shutil
import struct
import time
import zlib

import msgspec
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import own_modules as own
from graphkiln.export import export, pack
from graphkiln.export.packed.packing import VERSION, sealed
from graphkiln.runtime import BackendUnavailable, Graph, InputError, load, verify
from graphkiln.runtime.backends.native.cpu.calls import Kind
from graphkiln.runtime.backends.native.cpu.variants import best_variant
from graphkiln.runtime.program.functions import FUNCTIONS
from graphkiln.runtime.program.passes.colours import TABLES
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.store.notes import Note, write_note
from sdk.api import Failed, Model
from sdk.small_files import STORED, all_files
from support import FORMATS, RELEASE, randomised, ring, without_the_library

HEADER = 32
GRAPHS = FORMATS / "packed-1/graphs.gk"


def parts_of(content):
    """A file's tree, and the bytes of its arrays."""
    [length] = struct.unpack_from("<Q", content, HEADER)
    head = content[HEADER + 8 : HEADER + 8 + length]
    for spare in range(8):
        try:
            return msgspec.msgpack.decode(head[: length - spare]), bytearray(content[HEADER + 8 + length :])
        except msgspec.DecodeError:
            continue
    raise AssertionError("it is no document")


def file_of(tree, arrays):
    head = msgspec.msgpack.encode(tree)
    head += bytes(-len(head) % 8)
    return sealed(struct.pack("<Q", len(head)) + head + arrays)


def with_a_wrong_bias(source, file, few=True):
    """Its checksum is right. Without `few`, the cases that opening tries have no rule."""
    tree, arrays = parts_of(source.read_bytes())
    start, size = struct.unpack(">QQ", tree["cpu"]["layers"][-1]["bias"].data)
    np.frombuffer(arrays, np.float32, size // 4, start)[0] += 1
    start, size = struct.unpack(">QQ", tree["few"].data)
    if not few:
        arrays[start : start + size] = arrays[start : start + size].replace(b"rules", b"rulez")
    file.write_bytes(file_of(tree, arrays))
    return file


@pytest.mark.never_skipped
@pytest.mark.parametrize("file", STORED, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_stored_file_of_each_version_still_passes(file):
    assert {each.parent.name for each in STORED} == {f"packed-{k}" for k in range(1, VERSION + 1)}
    assert verify(file, require="native-cpu").passed


def test_the_numbers_that_files_hold_keep_their_meaning():
    """A new kind or function goes at the end. Any other change needs a new format version."""
    names = [*(kind.name for kind in Kind)][:29], [*FUNCTIONS][:24], TABLES[:10]
    assert zlib.crc32(repr(names).encode()) == 3183131897


def test_the_commands_take_the_file_as_they_take_its_bundle(cli, graph_bundle, graph_file, tmp_path):
    written = cli("pack", graph_bundle, "--out", file := tmp_path / "model.gk", "--json").json
    assert (written["bytes"], written["gpus"], written["parity"]["status"]) == (file.stat().st_size, [], "passed")
    assert (
        cli("predict", file, graph_file).out == cli("predict", graph_bundle, graph_file, "--backend", "native-cpu").out
    )
    checked = cli("verify", file, "--json", "--report", tmp_path / "report.html").json
    assert [(each["backend"], each["status"]) for each in checked["results"]] == [
        ("native-cuda", "not run"),
        ("native-cpu", "passed"),
    ]
    assert checked["audit"]["bundle_sha256"] == open_bundle(graph_bundle).hashes["bundle_sha256"]
    assert cli("verify", file, "--require", "native-cuda").status == 1
    refusals = {
        "exists": ["pack", graph_bundle, "--out", file],
        "holds fp32, not int8": ["predict", file, graph_file, "--precision", "int8"],
        "takes no --data": ["verify", file, "--data", graph_file],
        "give its bundle": ["inspect", file],
        "cannot be packed": ["pack", RELEASE / "motion/model.kiln", "--out", tmp_path / "motion.gk"],
    }
    for message, words in refusals.items():
        assert ((done := cli(*words)).status, message in done.err) == (2, True), done.err


def test_python_words_a_bad_item_and_pickles_the_model(packed, graph_bundle):
    graphs = [ring(5, [0] * 5), Graph(2, [(0, 1)], ["1", "2"])]
    with load(packed(graph_bundle)) as model:
        assert (model.backend, model.classes) == ("native-cpu", open_bundle(graph_bundle).codec.classes)
        with pytest.raises(InputError, match=r"^item 1: the item has 99 nodes"):
            model.predict([graphs[0], ring(99, [0] * 99)])
        expected = load(graph_bundle, "native-cpu").predict(graphs)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(graphs), expected)
        assert model.predict([]).shape == (0, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("module", "example"), [(own.Factors, own.tables), (own.Convolutional, own.channels_first)])
def test_a_modules_tensors_go_in_and_come_out_in_its_own_layout(module, example, tmp_path):
    torch.manual_seed(0)
    export(randomised(module()), list(map(example, (3, 4, 8))), out=tmp_path / "m.kiln", buckets=1, batch=1)
    pack(tmp_path / "m.kiln", out=tmp_path / "m.gk")
    expected = tree_leaves(load(tmp_path / "m.kiln", "native-cpu").predict([item := example(7)]))
    with Model(tmp_path / "m.gk") as model:
        arrays = [x.numpy() for x in tree_leaves(item) if isinstance(x, torch.Tensor)]
        from_c = model.tensors(arrays, [x.dtype for x in expected])
    for found in (from_c, tree_leaves(load(tmp_path / "m.gk").predict([item]))):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.slow
def test_a_lower_precision_is_held_to_its_rounding(graph_checkpoint, graph_file, tmp_path):
    export(
        graph_checkpoint, graph_file, out=tmp_path / "m.kiln", buckets=1, batch=1, precision=["fp32", "bf16"], budget=1
    )
    file = tmp_path / "m.gk"
    assert pack(tmp_path / "m.kiln", out=file, precision="bf16").parity.max_error > 1e-4
    assert load(file).precision == "bf16"
    with pytest.raises(Failed, match=r"^3: .*the mean error is"):
        Model(with_a_wrong_bias(file, tmp_path / "wrong.gk"))


def test_a_failure_on_any_device_keeps_a_bundle_from_being_packed(graph_bundle, copy, tmp_path):
    write_note(
        open_bundle(bundle := copy(graph_bundle)), Note("native-cpu", "fp32", "another CPU", False, "too far off")
    )
    with pytest.raises(BackendUnavailable, match=r"on another CPU \(too far off\)"):
        pack(bundle, out=tmp_path / "m.gk")
    assert not (tmp_path / "m.gk").exists()


def test_wrong_answers_are_refused_as_it_opens(tmp_path):
    file = with_a_wrong_bias(GRAPHS, tmp_path / "wrong.gk")
    with pytest.raises(Failed, match=r"^3: .*wrong.gk: native-cpu answers golden cases wrongly .*the largest error is"):
        Model(file)
    with pytest.raises(BackendUnavailable, match="answers golden cases wrongly"):
        load(file)


@pytest.mark.parametrize("lost", ["the cache", "the folder"])
def test_what_has_failed_verify_is_refused_until_it_passes(tmp_path, cache, lost):
    file = with_a_wrong_bias(GRAPHS, tmp_path / "wrong.gk", few=False)
    with Model(file) as model:
        with pytest.raises(Failed, match=r"^1: the largest error is"):
            model.verify()
        with pytest.raises(Failed, match=r"^3: it has failed verification"):
            model.graphs([])
    assert verify(file).status == "failed"
    [note] = tmp_path.glob(".*.verdict")
    shutil.rmtree(cache) if lost == "the cache" else note.unlink()
    with pytest.raises(BackendUnavailable, match=r"has failed verification on this kind of device \(the largest error"):
        load(file)


def test_a_pass_lifts_a_failure_that_it_cannot_remove(tmp_path, cache, monkeypatch):
    """As if a sound file had failed through a fault of the machine's, which has been mended since."""
    shutil.copy(GRAPHS, file := tmp_path / "m.gk")
    crc, length = struct.unpack_from("<IQ", file.read_bytes(), 20)
    name = f"graphkiln-{crc}-{length}-{best_variant().name}.verdict"
    (cache / "verdicts").mkdir()
    for note in (beside := tmp_path / f".{name}", cache / "verdicts" / name):
        note.write_text("1 a fault")
    with pytest.raises(Failed, match="a fault"):
        Model(file)
    with monkeypatch.context() as another_user:
        another_user.setenv("GRAPHKILN_CACHE", str(tmp_path / "other"))
        assert verify(file).passed
    assert load(file).backend == "native-cpu"
    assert verify(file).passed
    beside.write_text("1 a fault")  # As in a folder that is read-only.
    assert load(file).backend == "native-cpu"


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-1], "truncated or altered"),
        (lambda x: x[:20], "truncated or altered"),
        (lambda x: x + b"\n", "truncated or altered"),
        (lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:], "truncated or altered"),
        (lambda x: x[:16] + bytes([VERSION + 1]) + x[17:], f"format version {VERSION + 1}, .*upgrade graphkiln"),
        (lambda x: b"", "not a file that `graphkiln pack` wrote"),
        (lambda x: sealed(bytes(16)), "damaged"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_status_and_a_message(damage, message, tmp_path):
    (file := tmp_path / "m.gk").write_bytes(damage(GRAPHS.read_bytes()))
    with pytest.raises(Failed, match=f"^2: {file}: .*{message}"):
        Model(file)
    with pytest.raises(InputError, match=message):
        load(file)


def test_a_path_that_is_no_file_and_an_install_with_no_library_say_so(tmp_path, monkeypatch):
    for path, message in ((tmp_path, "it is no file; `graphkiln pack` makes one"), (tmp_path / "a", "No such file")):
        with pytest.raises(Failed, match=f"^2: .*{message}"):
            Model(path)
    without_the_library(monkeypatch)
    with pytest.raises(BackendUnavailable, match="cannot read a packed file"):
        load(GRAPHS)


def places_in(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places_in(value)


def mutated(content, rng):
    """One to three of its numbers, names or arrays are changed, and its checksum is mended."""
    tree, arrays = parts_of(content)
    places = list(places_in(tree))
    for holder, key in (places[k] for k in rng.integers(len(places), size=rng.integers(1, 4))):
        value, number = holder[key], rng.choice([-2, -1, 0, 1, 2, 3, 5, 17, 28, 1000, 2**31]).item()
        if isinstance(value, int):
            holder[key] = value + number if rng.random() < 0.5 else number
        elif isinstance(value, msgspec.msgpack.Ext) and (span := struct.unpack(">QQ", value.data))[1] >= 4:
            struct.pack_into("<I", arrays, span[0] + 4 * rng.integers(span[1] // 4), number % 2**32)
        else:
            other, its = places[rng.integers(len(places))]
            holder[key] = msgspec.msgpack.decode(msgspec.msgpack.encode(other[its]))
    return file_of(tree, arrays)


@pytest.mark.slow
@pytest.mark.kernels
def test_no_file_with_a_right_checksum_does_more_than_fail(tmp_path):
    """Under `make test-sanitized`, any stray access ends the run. `make fuzz` goes much further."""
    files, rng, file, statuses = all_files(), np.random.default_rng(0), tmp_path / "m.gk", []
    until = time.process_time() + float(os.environ.get("GRAPHKILN_FUZZ_SECONDS", 0))
    while len(statuses) < 2000 or time.process_time() < until:
        file.write_bytes(mutated(files[len(statuses) % len(files)], rng))
        try:
            with Model(file):
                statuses.append("0")
        except Failed as error:
            statuses.append(str(error)[0])
    assert set(statuses) == {"0", "2", "3"}

"""The kernels' PTX in the simulator: its numbers, what it costs, and the faults that the simulator finds."""

import dataclasses
import json
import re
import shutil
from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("triton")

from random_modules import RandomModule, example

from graphkiln.export.tensors import open_tensors
from graphkiln.runtime import BackendUnavailable, Word
from graphkiln.runtime.backends.native.cuda import decoder, device, lowered, tiles
from graphkiln.runtime.backends.native.cuda.interpreter import Interpreted
from graphkiln.runtime.backends.native.cuda.packing import Capacity
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.tasks.decoding.config import DecoderConfig
from graphkiln.tools.gpu_check.molecules import molecules
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint
from graphkiln.train.original import Original
from graphkiln.train.tasks.decoding.objective import MixedData
from graphkiln.train.tasks.decoding.sum_product_task import SumProductTask
from stand_in.engines import assert_as_the_original, compiled, unexported
from stock import assert_close
from support import (
    AWKWARD_PPGNS,
    LONG,
    ROOT,
    awkward_decoder,
    awkward_ppgn,
    long_only,
    random_classifier,
    randomised,
    ring,
)

pytestmark = pytest.mark.slow

SMS = 132  # Of an H100.
MOST_INSTRUCTIONS = 15_000_000  # In fp32, for one graph of 18 nodes, with the tiles that were fastest on an H100.


def answers(opened, *batches):
    with closing(opened()) as backend:
        return [row for batch in batches for row in backend.answer(batch)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_papers_network_is_11_launches_of_one_wave_and_nothing_spills(gpu, precision, tmp_path):
    graph = ring(18, [k % 7 for k in range(18)])
    checkpoint = random_classifier([graph], width=400, head="mlp", relu_after_m4=True)
    outputs = answers(compiled(checkpoint, tmp_path, precision, [Capacity(512, 1)]), [graph])
    assert_as_the_original(outputs, checkpoint, [graph], 2e-6 if precision == "fp32" else 2**-6)
    assert len(gpu.launches) == 11
    assert 10**6 < sum(launch.instructions for launch in gpu.launches) <= MOST_INSTRUCTIONS
    for launch in gpu.launches:
        assert (launch.blocks <= SMS * launch.blocks_at_once, launch.registers > 0, launch.stack_bytes) == (1, 1, 0), (
            launch
        )


def test_fp32_is_as_exact_as_pytorchs_though_the_tensor_cores_round_towards_zero(gpu, tmp_path):
    checkpoint, graphs = read_checkpoint(ROOT / "artifacts/qm9"), molecules(4)
    ours = answers(compiled(checkpoint, tmp_path, capacities=[Capacity(2048, 256)]), graphs)
    exact, theirs = (np.array(list(map(Original(checkpoint, dtype), graphs))) for dtype in ("float64", "float32"))
    error, usual = (np.abs((found - exact) / checkpoint.task.codec.scale).mean() for found in (ours, theirs))
    assert error < 1.5 * usual


@pytest.mark.parametrize(("precision", "arch"), [("fp32", 90), ("bf16", 90), ("fp32", 80), ("bf16", 89)])
def test_the_tiles_for_a_batch_fit_and_answer_rightly(gpu, precision, arch, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "FEW_ROWS", 0)
    gpu.settings.major, gpu.settings.minor = divmod(arch, 10)
    checkpoint, graphs = awkward_ppgn({"width": 400, "blocks": 1}, (11, 1, 2, 5))
    outputs = answers(compiled(checkpoint, tmp_path, precision, [Capacity(256, 256)], arch), graphs)
    assert_as_the_original(outputs, checkpoint, graphs, 1e-5 if precision == "fp32" else 2**-6)
    assert [launch for launch in gpu.launches if arch == 90 and launch.stack_bytes] == []


@pytest.mark.parametrize("config", AWKWARD_PPGNS if LONG else AWKWARD_PPGNS[3:])
def test_graphs_are_answered_as_by_the_original_and_batch_mates_change_no_bit(gpu, config, tmp_path):
    checkpoint, graphs = awkward_ppgn(config | ({} if LONG else {"blocks": 2}), (11, 1, 2, 5))
    opened = compiled(checkpoint, tmp_path, capacities=[Capacity(256, 1), Capacity(256, 256)])
    assert_as_the_original(together := answers(opened, graphs), checkpoint, graphs)
    assert_as_the_original(answers(opened, *([graph] for graph in graphs)), checkpoint, graphs)
    np.testing.assert_array_equal(answers(opened, graphs[:1:-1], graphs[1::-1]), together[::-1])


@long_only
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("rows", ["few", "many"])
def test_every_tile_that_tuning_tries_answers_rightly(gpu, precision, rows, tmp_path, monkeypatch):
    checkpoint, graphs = awkward_ppgn({"width": 200, "blocks": 2}, (11,))
    choices = tiles.candidates(precision, rows)
    for k in range(max(map(len, choices.values()))):
        own = tiles.Tiles(**{name: each[k % len(each)] for name, each in choices.items()})
        monkeypatch.setattr(
            "graphkiln.export.engines.triton_builder.default_tiling", lambda _, x=own: tiles.Tiling(x, x)
        )
        outputs = answers(compiled(checkpoint, tmp_path, precision, [Capacity(256, 1)]), graphs)
        assert_as_the_original(outputs, checkpoint, graphs, 1e-5 if precision == "fp32" else 2**-6)


@pytest.mark.parametrize("seed", range(20) if LONG else [1])
def test_a_random_module_is_answered_as_by_the_module(gpu, seed, tmp_path):
    checkpoint, _, _ = open_tensors(RandomModule(seed), [example(n) for n in (3, 4, 8)])
    items, largest = [example(n, seed=1) for n in (6, 3)], {"nodes": 6, "size1": 12}
    with closing(Interpreted(unexported(checkpoint, largest), "fp32", 1)) as planner:
        prepared = planner.program.prepare([planner.encode(planner.codec.accept(item))[0] for item in items])
        capacity = Capacity.holding(*planner.program.pack(prepared, planner.new_worker().packed))
    outputs = answers(compiled(checkpoint, tmp_path, capacities=[capacity], largest=largest), items)
    assert_close(outputs, list(map(Original(checkpoint), items)), 5e-5)


def test_a_round_of_the_shipped_decoder_has_at_most_400_instructions_and_loads_nothing(gpu, tmp_path):
    checkpoint = read_checkpoint(ROOT / "artifacts/ldpc")
    noise = Word(np.random.default_rng(0).normal(size=96))
    assert not checkpoint.task.codec.is_codeword(Original(checkpoint)(noise))  # So it takes all the rounds.
    answers(compiled(checkpoint, tmp_path), [Word(np.full(96, -3.0))], [noise])
    none, every = gpu.launches
    assert 100 < (every.instructions - none.instructions) / every.warps / checkpoint.task.model.rounds <= 400
    assert (every.threads, every.global_loads, every.stack_bytes) == (256, none.global_loads, 0)


@pytest.mark.parametrize(("on_the_chip", "arch"), [(True, 89), (False, 90)])
def test_words_are_answered_as_by_the_original(gpu, on_the_chip, arch, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_ON_THE_CHIP", 4096 * on_the_chip)
    gpu.settings.major, gpu.settings.minor = divmod(arch, 10)
    checkpoint, words = awkward_decoder(rounds=2)
    outputs = answers(compiled(checkpoint, tmp_path, arch=arch), words[:-2], words[-2:])
    np.testing.assert_allclose(outputs, list(map(Original(checkpoint), words)), rtol=1e-5, atol=5e-5)


def test_a_full_batch_of_very_short_words_is_answered(gpu, tmp_path):
    task = SumProductTask(DecoderConfig(1), MixedData(), Code(3, ((0, 1), (1, 2))))
    checkpoint = Checkpoint(task, randomised(task.network()))
    words = list(map(Word, np.random.default_rng(0).normal(size=(160, 3))))
    outputs = answers(compiled(checkpoint, tmp_path), words)
    np.testing.assert_allclose(outputs, list(map(Original(checkpoint), words)), rtol=1e-5, atol=5e-5)


def test_a_warmup_that_fails_at_any_call_leaves_nothing_for_close_to_wait_for(gpu, sound):
    gpu.settings.major, gpu.settings.minor, gpu.settings.runs_kernels = 8, 9, False
    with closing(sound["decoder"][-1]()) as backend:
        backend.program.capacities = [Capacity(256, 1)]
        gpu.clear_log()
        backend.warmup()
        calls = [number for number, name in enumerate(gpu.calls, 1) if name in ("cuMemHostAlloc", "cuGraphLaunch")]
    assert len(calls) == 6
    for number in calls:
        (backend := sound["decoder"][-1]()).program.capacities = [Capacity(256, 1)]
        gpu.clear_log()
        gpu.settings.failing_call = number
        with pytest.raises(BackendUnavailable, match="OUT_OF_MEMORY"):
            backend.warmup()
        gpu.settings.failing_call, busy, backend.workers._busy = 0, backend.workers._busy, 0  # Or this would hang.
        backend.close()
        assert (busy, gpu.leaks()) == (0, [])


# Planted faults. Most leave the numbers right in the order in which the simulator runs.


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """For a PPGN and for a decoder: the checkpoint, an item, the engines' folder, and what opens them."""
    found, config = {}, {"width": 150, "blocks": 1, "head": "mlp", "head_widths": (140,)}
    for name, (checkpoint, items) in {"ppgn": awkward_ppgn(config, (11,)), "decoder": awkward_decoder(2)}.items():
        folder = tmp_path_factory.mktemp(name)
        found[name] = (
            checkpoint,
            items[0],
            folder,
            compiled(checkpoint, folder, "fp32", [Capacity(256, 1)], 89 + (name == "ppgn")),
        )
    return found


@pytest.fixture
def verdict(gpu, sound, tmp_path):
    """What is found wrong, once `spoil` has had a copy of the engines."""

    def run(network, spoil=lambda folder: None):
        checkpoint, item, folder, opened = sound[network]
        gpu.settings.major, gpu.settings.minor = (9, 0) if network == "ppgn" else (8, 9)
        spoil(copy := shutil.copytree(folder, tmp_path / "engines"))
        try:
            outputs = answers(lambda: opened(copy), [item])
        except BackendUnavailable:
            return gpu.fault
        return "nothing" if np.allclose(outputs[0], Original(checkpoint)(item), 1e-4, 1e-4) else "wrong numbers"

    return run


def edited(kernel, stretch, old, new):
    """Replaces `old` in the first stretch of the kernel's PTX that matches."""

    def spoil(folder):
        [file] = folder.glob(f"{kernel}-*.cubin")
        image = file.read_bytes()
        start, end = re.search(stretch, image, re.DOTALL).span()
        part, count = re.subn(old, lambda found: new.ljust(len(found[0])), image[start:end])
        assert count
        file.write_bytes(image[:start] + part + image[end:])

    return spoil


def between(first, last):
    return first + rb"(?:(?!" + first + rb").)*?" + last


BARRIER, ALL, LAST = rb"bar\.sync\s+0;", rb"\.entry.*ret;", "linear_and_read_out"
# The kernel, a stretch of its PTX, what is replaced there and by what; and what must then be found.
FAULTS = {
    "barrier after a copy": (LAST, between(rb"cp\.async\.wait", b"ldmatrix"), BARRIER, b"", "race in shared"),
    "barrier before a count": (LAST, between(rb"st\.global", rb"atom\."), BARRIER, b"", "by another block"),
    "barriers in the head": (LAST, between(rb"atom\.", b"ret;"), BARRIER, b"", "by another (warp|block)"),
    "barriers in the decoder": ("decode", between(rb"st\.global", rb"div\.approx"), BARRIER, b"", "race in"),
    "wait for a launch": ("product", ALL, rb"griddepcontrol\.wait;", b"", "by an earlier launch"),
    "wait for a copy": ("first_layers", ALL, rb"cp\.async\.wait_group\s+\d;", b"", "not waited for"),
    "wait for a product": (LAST, ALL, rb"wgmma\.wait_group\S+ \d;", b"", "never waited for"),
    "order of an atomic": (LAST, ALL, b"acq_rel", b"relaxed", "by another block"),
    "bound of a store": ("product", ALL, rb"@%p\d+ (?=st\.global)", b"", "race in global|out of bounds"),
    "unknown instruction": ("product", ALL, rb"fma\.rn", b"fma.rz", "does not know the instruction fma.rz"),
}


@pytest.mark.parametrize("network", ["ppgn", "decoder"])
def test_the_sound_code_has_no_fault(verdict, network):
    assert verdict(network) == "nothing"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_machine_code_is_caught(verdict, fault):
    kernel, *edit, found = FAULTS[fault]
    assert re.search(found, verdict("decoder" if kernel == "decode" else "ppgn", edited(kernel, *edit)))


@pytest.mark.parametrize(
    ("pointer", "change", "found"),
    [
        pytest.param("bias", {"offset": 0}, "wrong numbers", id="a wrong parameter"),
        pytest.param("out", {"offset": 4}, "misaligned", id="alignment"),
        pytest.param("shares", {"space": "output"}, "out of bounds", id="the bounds of a buffer"),
    ],
)
def test_a_wrong_pointer_is_caught(verdict, monkeypatch, pointer, change, found):
    def spoilt(program, capacity):
        plan = lowered.Plan(program, capacity)
        pointers = next(launch.pointers for launch in reversed(plan.launches) if pointer in launch.pointers)
        pointers[pointer] = dataclasses.replace(pointers[pointer], **change)
        return plan

    monkeypatch.setattr(lowered.Lowered, "plan", spoilt)
    assert found in verdict("ppgn")


def with_shared_memory(factor):
    def spoil(folder):
        index = json.loads((folder / device.INDEX).read_text())
        for binary in index["binaries"].values():
            binary["shared"] = int(binary["shared"] * factor)
        (folder / device.INDEX).write_text(json.dumps(index))

    return spoil


def test_too_little_shared_memory_is_caught(verdict):
    assert "out of bounds in shared memory" in verdict("ppgn", with_shared_memory(0.5))


def test_a_missing_opt_in_to_shared_memory_is_caught(verdict, monkeypatch):
    monkeypatch.setattr("cuda.bindings.driver.cuFuncSetAttribute", lambda *arguments: (0,))
    assert "has not opted in" in verdict("ppgn", with_shared_memory(2))  # Up to 48 KB needs none.

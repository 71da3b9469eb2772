"""The kernels that `build` made for native-cuda, and their launches, as runtime/library/gpu/plans.h takes them."""

import dataclasses
import json
from pathlib import Path
from typing import Any, get_args

import numpy as np

from graphkiln.export.packed.tasks import PackedTask
from graphkiln.runtime.backends.native.cpu.calls import Translation
from graphkiln.runtime.backends.native.cuda.backend import kernels_version, open_program
from graphkiln.runtime.backends.native.cuda.decoder import DecoderProgram
from graphkiln.runtime.backends.native.cuda.device import INDEX, Index
from graphkiln.runtime.backends.native.cuda.launch import Launch, Space
from graphkiln.runtime.backends.native.cuda.lowered import BATCH_ROWS, Lowered
from graphkiln.runtime.backends.native.cuda.packing import MOST_ITEMS, WORDS_A_ROW, starts_of
from graphkiln.runtime.program.document import numbered_axes
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.store.engines import EngineKey, built_engines, find_engines


def built_for_gpus(bundle: Bundle, precision: str, root: Path) -> dict[str, Path]:
    """The folder for each architecture. Stale kernels are an error, since the user expects them in the file."""
    keys = (built.key for built in built_engines(root))
    own = [key for key in keys if (key.backend, key.precision) == ("native-cuda", precision)]
    devices = sorted({key.device for key in own if key.bundle == bundle.digest} or {key.device for key in own})
    wanted = (EngineKey("native-cuda", kernels_version(), device, precision, bundle.digest) for device in devices)
    return {key.device: find_engines(bundle, key, root)[0] for key in wanted}


def described_gpu(bundle: Bundle, task: PackedTask, precision: str, device: str, folder: Path) -> dict[str, Any]:
    index = parse(Index, json.loads((folder / INDEX).read_bytes()))
    program, names = open_program(bundle, precision, index.tiling), list(index.binaries)

    def described(launch: Launch) -> dict[str, Any]:
        return {
            "kernel": names.index(launch.binary),
            "warps": launch.warps,
            "grid": np.array(launch.grid, np.int32),
            "spaces": np.array([get_args(Space).index(x.space) for x in launch.arguments], np.int32),
            "offsets": np.array([x.offset for x in launch.arguments], np.int64),
            "numbers": np.array(launch.numbers, np.float32),
        }

    plans = [
        {
            "log_rows": capacity.rows.bit_length() - 1,
            "several": capacity.items > 1,
            "scratch": (plan := program.plan(capacity)).scratch,
            "starts": np.array(starts_of(program.program, capacity)[:-1] if isinstance(program, Lowered) else [], int),
            "launches": list(map(described, plan.launches)),
        }
        for capacity in program.capacities
    ]
    kernels = [
        {"name": name.partition("-")[0], "code": np.fromfile(folder / f"{name}.cubin", np.uint8)}
        | dataclasses.asdict(binary)
        for name, binary in index.binaries.items()
    ]
    return {
        "architecture": int(device.removeprefix("sm_")),
        "kernels": kernels,
        "plans": plans,
        "weights": np.frombuffer(program.weights, np.uint8),
        "words": WORDS_A_ROW * program.capacities[-1].rows,
        "outputs": program.outputs,
        **(_packing(program, task) if isinstance(program, Lowered) else _words(program, bundle.codec)),
    }


def _words(program: DecoderProgram, codec: Any) -> dict[str, Any]:
    order, edges = np.argsort(program.slots), codec.code.tanner.edges
    entry_of = order[np.searchsorted(program.slots[order], edges)].astype(np.int32)
    return {"batch": program.batch, "bits": program.bits, "entries": len(program.slots), "entry_of": entry_of}


def _packing(program: Lowered, task: PackedTask) -> dict[str, Any]:
    """The host works out the index of each scatter, and gives two more inputs for it."""
    grouped, sizes = program.packing.grouped, task.sizes
    more = [f"{part} of {name}" for name in grouped.values() for part in ("spans", "members")]
    indices = (
        Translation(Program(next(iter(grouped)), tuple(grouped)), task.tensors, sizes, "fp32") if grouped else None
    )
    return {
        "batch": MOST_ITEMS,
        "packing": program.packing.described([*task.tensors, *more], sizes, BATCH_ROWS),
        "results": [{"axes": numbered_axes(op.axes, sizes), "width": op.width} for op in program.program.results],
        "grouped": [
            {"axes": numbered_axes(op.axes, sizes), "groups": numbered_axes(op.type.indexes or (), sizes)}
            for op in grouped
        ],
        "indices": indices and indices.described(list(grouped)),
    }

"""Checks a bundle, writes it as a packed file, and then checks the file."""

import dataclasses
import json
import os
import struct
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln.export.packed.golden import criterion_of, described_cases
from graphkiln.export.packed.gpu import built_for_gpus, described_gpu
from graphkiln.export.packed.tasks import PackedTask, packed_task
from graphkiln.runtime.backends import open_chosen, ranking
from graphkiln.runtime.backends.native.cpu.decoder import described_decoder
from graphkiln.runtime.backends.native.cpu.machine import described_calls, inputs_of
from graphkiln.runtime.backends.native.packed.backend import Packed
from graphkiln.runtime.backends.native.packed.file import About, open_packed
from graphkiln.runtime.errors import BackendUnavailable, InputError
from graphkiln.runtime.parity.check import ParityReport, check_parity
from graphkiln.runtime.parity.packed import check_packed
from graphkiln.runtime.parity.serving import FEW_CASES
from graphkiln.runtime.program.document import dump_document, nested
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.store.bundle import Bundle, open_bundle
from graphkiln.runtime.store.engines import engine_root
from graphkiln.runtime.store.manifest import PACKED_MAGIC
from graphkiln.runtime.store.notes import read_notes
from graphkiln.runtime.tasks.decoding.rounds import Rounds
from graphkiln.runtime.tasks.graphs.properties import AssayCodec

VERSION = 1  # As in runtime/library/file.h.


@dataclass(frozen=True)
class PackResult:
    """What `pack` wrote: its `path` and `bytes`, the `gpus` that it has kernels for, and its `parity` on this CPU."""

    path: str
    bytes: int
    gpus: tuple[str, ...]
    parity: ParityReport


def pack(
    bundle: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    precision: str | None = None,
    engine_dir: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> PackResult:
    """Write a bundle as one file, which C programs open with `gk_open`, and Python with `load`.

    It holds one precision, by default the bundle's first. It also holds any kernels that `build` has made for
    native-cuda. The file appears only if it passes its golden cases.
    """
    check_target(out := Path(out), force=force, folder=False, inputs=[bundle])
    opened = open_bundle(bundle)
    tree, gpus = _described(opened, opened.choose_precision(precision), engine_dir)
    with publish(out, force=force, folder=False) as draft:
        draft.write_bytes(sealed(dump_document(tree)))
        with closing(Packed(open_packed(draft), "native-cpu", None, None, to_verify=True)) as backend:
            parity = check_packed(backend).require("so no file was written")
        size = draft.stat().st_size
    return PackResult(str(out), size, tuple(gpus), parity)


def sealed(document: bytes) -> bytes:
    return struct.pack("<16sIIQ", PACKED_MAGIC, VERSION, zlib.crc32(document), len(document)) + document


def _described(
    bundle: Bundle, precision: str, engine_dir: str | os.PathLike[str] | None
) -> tuple[dict[str, Any], list[str]]:
    if precision == "fp16":
        raise InputError("a packed file runs on the native backends, which have no fp16; pack fp32, bf16 or int8")
    codec, program, root = bundle.codec, bundle.program(), engine_root(bundle, engine_dir)
    task = packed_task(bundle, inputs_of(program))
    with closing(open_chosen(bundle, "native-cpu", precision, None, engine_dir)) as backend:
        gpus = built_for_gpus(bundle, precision, root)
        _require_no_failure(bundle, precision, ["native-cpu", *["native-cuda"] * bool(gpus)])
        report = check_parity(backend, cases := bundle.cases()).require("so no file was written")
        few, golden = described_cases(backend, cases[:FEW_CASES], few=True), described_cases(backend, cases, few=False)
    about = About(
        dataclasses.replace(bundle.manifest, precisions=(precision,)),
        bundle.hashes,
        bundle.checkpoint_manifest().readings,
        criterion_of(precision, report.criterion),
        tuple(not case.edge for case in cases),
        report.weights is not None,
    )
    results = {"members": getattr(codec, "members", 1), "probabilities": isinstance(codec, AssayCodec)}
    rounds, order = Rounds.of(program, codec), ranking(bundle, precision, root)
    return {
        "name": codec.name,
        "precision": precision,
        "task": task.encoder,
        "output_names": list(map(str, task.output_names)),
        "input_names": task.input_names,
        **results,
        "json": json.dumps(results | _facts(bundle, task), ensure_ascii=False),
        "about": json.dumps(dataclasses.asdict(about)),
        "cpu": described_decoder(rounds) if rounds else described_calls(program, task.tensors, task.sizes, precision),
        "gpus": [described_gpu(bundle, task, precision, device, folder) for device, folder in gpus.items()],
        "gpu_first": bool(gpus) and order.index("native-cuda") < order.index("native-cpu"),
        "few": nested(few),
        "golden": nested(golden),
    }, list(gpus)


def _facts(bundle: Bundle, task: PackedTask) -> dict[str, Any]:
    largest = {axis: size for axis, size in bundle.largest.items() if axis != "rows0"}
    return task.facts | {"largest": largest, "smallest": bundle.manifest.smallest} | bundle.hashes


def _require_no_failure(bundle: Bundle, precision: str, backends: list[str]) -> None:
    """Refuse a bundle that has failed `verify` on any kind of device, since the file may go anywhere."""
    for name in backends:
        bundle.require_not_refused(name, precision)
    for note in read_notes(bundle):
        if not note.passed and note.backend in backends and note.precision == precision:
            raise BackendUnavailable(
                f"graphkiln verify failed {note.backend} in {precision} on {note.cpu} ({note.reason}); mend the cause, "
                f"and run graphkiln verify{' --data' * note.on_data} there again"
            )

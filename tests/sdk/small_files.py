"""Small packed files, which between them have every kind of call. They are what the fuzzers start from.

python -m sdk.small_files FOLDER
"""

import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from graphkiln.export.packed.packing import sealed
from graphkiln.export.packed.tasks import packed_task
from graphkiln.runtime.backends.native.cpu.machine import described_calls, inputs_of
from graphkiln.runtime.backends.native.packed.items import stored_item
from graphkiln.runtime.program.document import dump_document, nested
from graphkiln.runtime.tasks.tensors import cover, dims_of
from programs import TASKS, by_the_interpreter, random_program
from stock import NETWORKS
from support import FORMATS

STORED = sorted(FORMATS.glob("packed-*/*.gk"))
SEEDS = [seed for seed in range(36) if TASKS[seed % len(TASKS)] != "motion"]


def of_a_random_program(seed):
    """Its golden answers are the NumPy interpreter's, on NumPy's encoding. Only fp32 is held to them."""
    program, codec, _ = random_program(seed)
    precision = ("fp32", "bf16", "fp32", "int8")[seed % 4]
    items = NETWORKS[TASKS[seed % len(TASKS)]]()[1]
    items = [items[0], items[-1]]
    encoded = list(map(codec.encode, items))
    largest = cover([dims_of(next(iter(codec.forms.values())), each) for each in encoded])
    bundle = SimpleNamespace(codec=codec, largest=largest, manifest=SimpleNamespace(smallest={}))
    task = packed_task(bundle, inputs_of(program))
    cases = [
        {"name": "random", "item": stored_item(codec, item)[0], "expected": np.asarray(x, float)}
        | {"unit": np.array(max(1.0, np.abs(x).max()), float)}
        for item, x in zip(items, by_the_interpreter(program, codec, encoded), strict=True)
    ]
    rule = {"measure": 0, "cases": np.arange(2, dtype=np.int32), "limit": 1e-4 if precision == "fp32" else np.inf}
    golden = nested({"cases": cases, "rules": [rule]})
    tree = {"name": codec.name, "precision": precision, "task": task.encoder, "members": 1, "json": "{}"}
    tree |= {"output_names": list(map(str, task.output_names)), "few": golden, "golden": golden}
    return sealed(dump_document(tree | {"cpu": described_calls(program, task.tensors, task.sizes, precision)}))


def all_files():
    return [*map(Path.read_bytes, STORED), *map(of_a_random_program, SEEDS)]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for content in all_files():
        (folder / f"{zlib.crc32(content)}.gk").write_bytes(content)

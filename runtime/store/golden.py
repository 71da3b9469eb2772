"""Golden cases: raw inputs with the original network's float64 outputs, as gzipped JSON Lines."""

import gzip
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.tasks.codec import Codec

FP32_TOLERANCE = 1e-4  # Of an output's spread.
INVENTED = "invented"  # Starts the name of a case that is drawn at random, and not made from another.
# What a case is held to. Only where an iteration makes rounding grow is it less than its outputs.
Held = Literal["outputs", "decisions", "errors"]


@dataclass(frozen=True)
class Case:
    name: str
    item: Any
    expected: np.ndarray
    target: Any = None
    edge: bool = False  # Chosen or made to probe a limit, and so no fair sample of the data.
    names: str | None = None  # In the original's answer: see names_in_answer.
    held: Held = "outputs"
    invented: bool = False
    reach: float = 0.0  # Of an invented case: up to how many spreads its outputs are of a usual size; or 0.
    # In each lower precision, its mean error at export: the largest on the backends that passed on the data.
    rounding: dict[str, float] = field(default_factory=dict)


def write_cases(file: Path, codec: Codec, cases: Sequence[Case]) -> None:
    lines = [
        {
            "name": case.name,
            "item": codec.dump_item(case.item),
            "expected": case.expected.tolist(),
            "target": np.asarray(case.target).tolist(),
            "edge": case.edge,
            "wording": case.names,
            "held": case.held,
            "invented": case.invented,
            "reach": case.reach,
            "rounding": case.rounding,
        }
        for case in cases
    ]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    file.write_bytes(gzip.compress(text.encode(), compresslevel=6, mtime=0))


def read_cases(file: Path, codec: Codec) -> Iterator[Case]:
    with gzip.open(file) as stream:
        for c in map(json.loads, stream):
            yield Case(
                c["name"],
                codec.load_item(c["item"]),
                np.array(c["expected"]),
                c["target"],
                c["edge"],
                c.get("wording"),
                c.get("held", "outputs"),
                c.get("invented", c["edge"] and c["name"].startswith(INVENTED)),
                c.get("reach", 0.0),
                c.get("rounding", {}),
            )

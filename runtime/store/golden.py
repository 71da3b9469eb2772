"""Golden cases: raw inputs with the original network's float64 outputs, as gzipped JSON Lines."""

import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.tasks.codec import Codec

INVENTED = "invented"  # Starts the name of an edge case that owes nothing to the data.
# What a case is held to. Only where an iteration makes rounding grow is it less than its outputs.
Held = Literal["outputs", "decisions", "errors"]


@dataclass(frozen=True)
class Case:
    name: str
    item: Any
    expected: np.ndarray
    target: Any = None
    edge: bool = False  # Chosen or made to probe a limit, and so no fair sample of the data.
    names: str | None = None  # In the original's answer: see Codec.names_in_answer.
    held: Held = "outputs"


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
        }
        for case in cases
    ]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    file.write_bytes(gzip.compress(text.encode(), compresslevel=6, mtime=0))


def read_cases(file: Path, codec: Codec) -> list[Case]:
    with gzip.open(file) as stream:
        lines = [json.loads(line) for line in stream]
    return [
        Case(
            c["name"],
            codec.load_item(c["item"]),
            np.array(c["expected"]),
            c["target"],
            c["edge"],
            c.get("wording"),
            c.get("held", "outputs"),
        )
        for c in lines
    ]

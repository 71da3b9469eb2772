"""Golden cases: raw inputs with the original network's float64 outputs, as gzipped JSON Lines.

Each line of golden.jsonl.gz is one `Case`, and its keys are that class's fields. Two differ: `item` is what the codec's
`dump_item` gives, and `names` is stored as "wording". Older bundles lack the keys that `read_cases` has defaults for.
"""

import gzip
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.runtime.tasks.codec import Codec

FP32_TOLERANCE = 1e-4  # The largest error allowed, as a share of the output's spread.
INVENTED = "invented"  # Starts the name of a case that is drawn at random, and not made from another.
# What must match the original: the case's outputs, only its decisions, or only the task's errors over all cases. The
# last two are for iterations in which rounding grows.
Held = Literal["outputs", "decisions", "errors"]


@dataclass(frozen=True)
class Case:
    name: str
    item: Any
    expected: np.ndarray  # The original's outputs.
    target: Any = None  # The item's label, if it has one.
    edge: bool = False  # Chosen or made to probe a limit, and so no fair sample of the data.
    names: str | None = None  # The classes and field names in the original's answer. See `names_in_answer`.
    held: Held = "outputs"
    invented: bool = False  # Whether the item was made up, and not taken from the user's data.
    # For an invented case, the size of outputs that still counts as usual, in spreads. Larger outputs are allowed
    # errors that are larger in proportion. 0 turns that off.
    reach: float = 0.0
    # The case's mean error at export, for each lower precision. It is from the worst of the backends that passed.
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

"""A program as JSON and arrays. Reading it makes each operator anew, so a damaged program is refused.

program/operators.json lists the `operators` in order. Its `output` and `blocks` are positions in that list, from 0. An
entry has the class's name as "operator", and then that class's fields from operators.py or iterations.py:

    {"operator": "Linear", "place": "blocks.0.m1.0", "x": 2, "weight": "blocks.0.m1.0.weight", ...}

- An operand is the position of an earlier operator.
- A real number is text, since JSON has no infinity.
- An array is a name. A weight of the checkpoint keeps its name there. Any other array is "#0", "#1" and so on, in
  program/arrays.safetensors.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, get_type_hints

import numpy as np

from graphkiln.runtime.errors import located
from graphkiln.runtime.program import iterations, operators
from graphkiln.runtime.program.operators import Op, field_names
from graphkiln.runtime.program.program import Program
from graphkiln.runtime.program.steps import digest
from graphkiln.runtime.program.types import IllTyped, Type, expect
from graphkiln.runtime.schema import parse, unknown

_KINDS: dict[str, Any] = {
    name: kind
    for name, kind in (vars(operators) | vars(iterations)).items()
    if isinstance(kind, type) and issubclass(kind, Op) and kind not in (Op, iterations.Iteration)
}


@dataclasses.dataclass(frozen=True)
class _Stored:
    operators: list[dict[str, Any]]
    output: int
    blocks: list[int]


def content_key(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, digest(array)


def dump_program(program: Program, known: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The JSON, and the arrays that it names and that are not among the `known` ones."""
    names, arrays = {content_key(array): name for name, array in known.items()}, dict[str, np.ndarray]()
    numbers = {op: k for k, op in enumerate(program.ops)}

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if (key := content_key(value)) not in names:
                names[key] = f"#{len(arrays)}"
                arrays[names[key]] = np.array(value, order="C")
            return names[key]
        if isinstance(value, Type):
            return dataclasses.asdict(value)
        if isinstance(value, float):
            return repr(value)  # JSON has no infinity.
        return numbers[value] if isinstance(value, Op) else list(map(plain, value)) if type(value) is tuple else value

    listed = [
        {"operator": type(op).__name__, "place": op.place} | {name: plain(value) for name, value in op.fields.items()}
        for op in program.ops
    ]
    return vars(_Stored(listed, plain(program.output), plain(program.blocks))), arrays


def load_program(value: Any, arrays: Mapping[str, np.ndarray], more: Iterable[type[Op]] = ()) -> Program:
    """The inverse of `dump_program`. `more` allows kinds of operator that no backend knows."""
    stored, ops = parse(_Stored, value), list[Op]()
    kinds: dict[str, Any] = _KINDS | {kind.__name__: kind for kind in more}

    def operand(number: Any) -> Op:
        expect(type(number) is int and 0 <= number < len(ops), "it reads an operator that does not come before it")
        return ops[number]

    def array(name: Any) -> np.ndarray:
        expect(isinstance(name, str) and name in arrays, f"there is no array {name!r}")
        return arrays[name]

    def read(hint: Any, value: Any, name: str) -> Any:
        if hint is Op or (hint == Op | None and value is not None):
            return operand(value)
        if hint in (tuple[Op, ...], tuple[np.ndarray, ...]):
            return tuple(read(hint.__args__[0], entry, name) for entry in parse(list[Any], value, name))
        if hint is float:
            return _real(parse(str, value, name))
        return array(value) if hint is np.ndarray else None if hint == Op | None else parse(hint, value, name)

    for number, entry in enumerate(stored.operators):
        with located(f"operator {number}"):
            if (kind := kinds.get(str(entry.get("operator")))) is None:
                raise unknown("operator", entry.get("operator"), _KINDS)
            names = "place", *field_names(kind)
            expect(entry.keys() == {"operator", *names}, f"its fields are not {', '.join(names)}")
            ops.append(kind(**{name: read(_hints(kind)[name], entry[name], name) for name in names}))
    return Program(operand(stored.output), tuple(map(operand, stored.blocks)))


_hints = cache(get_type_hints)


def _real(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise IllTyped(f"{text!r} is not a number") from None

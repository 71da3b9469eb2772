import math
import re
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Literal

import pytest

from graphkiln.runtime import InputError
from graphkiln.runtime.schema import parse, require


@dataclass(frozen=True)
class Part:
    name: str


@dataclass(frozen=True)
class Settings:
    width: int | tuple[int, ...] = 1
    levels: tuple[float, ...] = ()
    sets: tuple[Literal["d1", "d2"], ...] = ()
    parts: tuple[Part, ...] = ()
    units: dict[str, str] = field(default_factory=dict)

    def __post_init__(self):
        require(self.width != 0, "width", self.width, "positive")


def test_lists_become_tuples_and_one_value_stands_for_a_list():
    found = parse(Settings, {"width": [2, 3], "levels": 4, "sets": "d2", "parts": [{"name": "a"}]})
    assert found == Settings((2, 3), (4.0,), ("d2",), (Part("a"),))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "model is [], but must be a table"),
        ({"width": True}, "model.width is True, but must be a whole number or a list"),
        ({"width": 2**63}, "model.width is 9223372036854775808, but must be smaller"),
        ({"width": 0}, "width is 0, but must be positive"),
        ({"levels": [1, "x"]}, "model.levels[1] is 'x', but must be a finite number"),
        ({"levels": math.inf}, "model.levels[0] is inf, but must be a finite number"),
        ({"sets": ["d3"]}, "unknown model.sets[0] 'd3'; choose from d1, d2"),
        ({"widht": 2}, "unknown key 'model.widht'; did you mean 'model.width'?"),
        ({"parts": [{"name": "a", "size": 1}]}, "unknown key 'model.parts[0].size'"),
        ({"parts": [{}]}, "model.parts[0]: Object missing required field `name`"),
        ({"units": {"gap": 1}}, "model.units[...]: Expected `str`, got `int`"),
    ],
)
def test_a_wrong_value_is_refused_by_its_dotted_name(value, message):
    with pytest.raises(InputError, match=f"^{re.escape(message)}"):
        parse(Settings, value, "model")


def test_the_runtime_imports_without_msgspec():
    program = "import sys; sys.modules['msgspec'] = None; import graphkiln.runtime"
    subprocess.run([sys.executable, "-c", program], check=True)

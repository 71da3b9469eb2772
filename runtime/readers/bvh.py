"""The text of a BVH file: a tree of joints, each with its channels, and a row of all channels for each frame."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice

import numpy as np

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.readers.text.cells import number
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.numbers import later_rows
from graphkiln.runtime.readers.text.quotes import Line
from graphkiln.runtime.readers.text.tables import Row, number_table

FRAMES = re.compile(r"^[ \t]*Frames[ \t]*:[ \t]*(\d{1,15})", re.IGNORECASE | re.MULTILINE)
_FRAME_TIME = re.compile(r"\s*Frame\s*Time\s*:\s*(\S+)", re.IGNORECASE)
_CHANNEL = re.compile("[xyz](position|rotation|scale)")


@dataclass
class Joint:
    name: str
    parent: int
    end_site: bool
    offset: list[float] | None = None
    columns: dict[str, int] = field(default_factory=dict)  # By channel, such as "zrotation", in the file's order.

    @property
    def order(self) -> str:
        """The axes of the joint's rotations, outermost first. Axes without a channel come last, and stay at 0."""
        return "".join(dict.fromkeys([name[0] for name in self.columns if name[1:] == "rotation"] + list("xyz")))

    def read(self, frames: np.ndarray, kind: str, axes: str, otherwise: list[float]) -> np.ndarray:
        """The joint's channels of one kind, as (frames, 3).

        An axis without a channel gets its value from `otherwise`.
        """
        found = np.tile(np.array(otherwise, float), (len(frames), 1))
        for k, axis in enumerate(axes):
            if axis + kind in self.columns:
                found[:, k] = frames[:, self.columns[axis + kind]]
        return found

    def write(self, frames: np.ndarray, kind: str, axes: str, values: np.ndarray) -> None:
        for k, axis in enumerate(axes):
            if axis + kind in self.columns:
                frames[:, self.columns[axis + kind]] = values[:, k]


def parse_bvh(file: File) -> tuple[list[Joint], np.ndarray, float, str]:
    """The joints, parents first; the frames; the seconds per frame; and the text without its blank lines."""
    kept: list[str] = []

    def keeping() -> Iterator[Line]:
        for line in file.lines():
            if line[1].strip():
                kept.append(line[1])
                yield line

    lines = keeping()
    joints = _read_tree(file, lines)
    head = list(islice(dropwhile(lambda text: not FRAMES.match(text), (text for _, text in lines)), 2))
    count, time = (FRAMES.match(head[0]), _FRAME_TIME.match(head[1])) if len(head) == 2 else (None, None)
    if not count or not time:
        raise InputError(f"{file} is not a whole BVH file: `Frames:` and `Frame Time:` must follow its joints")
    if not 1e-6 < (seconds := number(time[1]) or 0) < 10:
        raise InputError(f"{file} has the frame time {time[1][:40]}; correct it")
    width = sum(len(joint.columns) for joint in joints)
    with located(file):
        limits.check_limit("frames times joints", int(count[1]) * len(joints), limits.TABLE_ENTRIES)
    rows = list(islice(later_rows(number_table(file, lines)), int(count[1]) + 1))
    if len(rows) != int(count[1]) or not rows:
        found = "more" if len(rows) > int(count[1]) else len(rows)
        raise InputError(f"{file} is not a whole BVH file: it announces {count[1]} frames, and has {found}")
    frames = np.array([row.expect(width, f"{width} channels").reals() for row in rows])
    # Exporters round the frame time: 0.033333 stands for 1/30.
    exact = 1 / max(1, round(1 / seconds))
    return joints, frames, exact if abs(exact - seconds) < 1e-4 * seconds else seconds, "".join(kept)


def _read_tree(file: File, lines: Iterator[Line]) -> list[Joint]:
    """Up to the root's closing brace. A line is one statement, perhaps with braces beside it."""
    joints, inside, width = list[Joint](), list[int](), 0
    statements = ((number, part.split()) for number, text in lines for part in re.split(r"(?<!\S)([{}])(?!\S)", text))
    for line, words in statements:
        row, key = Row(file, line, words[1:]), words[0].lower() if words else "{"
        joint = joints[inside[-1]] if inside else None
        if key == "{" or (not joints and key != "root"):  # HIERARCHY, or a title.
            continue
        if (key == "root" and not joints) or (key in ("joint", "end") and joint and not joint.end_site):
            joints.append(Joint(" ".join(row.fields), inside[-1] if inside else -1, key == "end"))
            inside.append(len(joints) - 1)
            with located(row.place):
                limits.check_limit("the number of joints", len(joints), limits.NODES)
        elif key == "offset" and joint and joint.offset is None:
            joint.offset = row.expect(3, "three offsets").reals()
        elif key == "channels" and joint and not joint.columns and not joint.end_site:
            names = [name.lower() for name in row.fields[1:]]
            if row.integers(0, 1) != [len(set(names))] or len(set(names)) < len(names):
                raise row.error("CHANNELS must give a count, and that many different channels; correct it")
            if odd := [name for name in names if not _CHANNEL.fullmatch(name)]:
                raise row.error(f"{odd[0][:40]!r} is not a channel such as Xposition or Zrotation; correct it")
            joint.columns = {name: width + k for k, name in enumerate(names)}
            width += len(names)
        elif key == "}" and joint and joint.offset is not None:
            inside.pop()
            if not inside:
                return joints
        else:
            raise row.error(f"{words[0][:40]!r} is out of place; a joint has one OFFSET, its CHANNELS and its children")
    raise InputError(f"{file} is not a whole BVH file: it has no ROOT, or ends before the root's closing brace")

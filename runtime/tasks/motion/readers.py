"""Motion capture: BVH, and the exponential-map files of the CMU and Human3.6M benchmarks."""

import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.tasks import arrays
from graphkiln.runtime.tasks.motion.skeleton import Clip, Skeleton
from graphkiln.runtime.text.files import File
from graphkiln.runtime.text.numbers import read_table

RATE_TOLERANCE = 0.05  # Exporters round the frame time: 0.008 stands for 1/120.
_FRAMES = re.compile(r"^\s*Frames\s*:\s*(\d+)", re.IGNORECASE | re.MULTILINE)


def read_exponential_map(file: File) -> Clip:
    """A row is the root's position, then a rotation vector for each joint. Theirs turn row vectors: ours, negated."""
    table, _ = read_table(file, whole=False)
    if not len(table) or table.shape[1] % 3 or table.shape[1] < 9:
        raise InputError(f"{file} has {len(table)} rows of {table.shape[1]}; a frame is 3 numbers, and 3 a joint")
    return Clip(-table[:, 3:].reshape(len(table), -1, 3))


@dataclass(frozen=True)
class Bvh:
    skeleton: Skeleton
    clip: Clip
    frame_seconds: float
    parsed: Any  # pybvh's own object.
    text: str

    def stride(self, frame_seconds: float) -> int:
        """How many of the file's frames make one of a model's."""
        ratio = frame_seconds / self.frame_seconds
        if abs(ratio - round(ratio)) > RATE_TOLERANCE * ratio:
            own, wanted = 1 / self.frame_seconds, 1 / frame_seconds
            raise InputError(f"it has {own:.4g} frames a second; resample it to a multiple of {wanted:.4g}")
        return round(ratio)

    def write_continued(self, stream: IO[bytes], future: np.ndarray, stride: int) -> None:
        """The clip and then `future`, at the clip's own rate. The root keeps its last speed and heading."""
        import pybvh

        positions, known = self.parsed.to_axisangle()
        keys = np.concatenate([known[-1:], future[:, _moving(self.parsed)]])
        keys[:, 0] = known[-1, 0]
        times = np.arange(1, len(future) * stride + 1)
        before, share = (times - 1) // stride, (((times - 1) % stride + 1) / stride)[:, None, None]
        rotations = (1 - share) * keys[before] + share * keys[before + 1]
        path = positions[-1] + times[:, None] * (positions[-1] - positions[-1 - 4 * stride]) / (4 * stride)
        blank = pybvh.Bvh(self.parsed.nodes, path, np.zeros_like(rotations), self.frame_seconds, world_up="+y")
        added = np.hstack([path, np.degrees(blank.from_axisangle(path, rotations).joint_angles).reshape(len(path), -1)])
        # The user's own text is kept as it is, joint names and all.
        stream.write(_FRAMES.sub(f"Frames: {len(known) + len(path)}", self.text.rstrip(), count=1).encode() + b"\n")
        np.savetxt(stream, added, "%.6f")


def read_bvh(file: File) -> Bvh:
    import pybvh

    text = "".join(line for _, line in file.lines() if line.strip())
    text = _FRAMES.sub(r"Frames: \1", text, count=1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Path(folder, "clip.bvh").write_text(text, encoding="utf-8")  # pybvh reads only files on disk.
        try:
            parsed = pybvh.read_bvh_file(Path(folder, "clip.bvh"), world_up="+y")
        except Exception as error:  # Its parser lets many kinds through.
            cause = str(error).replace(str(Path(folder, "clip.bvh")), file.key.name).partition("; use")[0]
            raise InputError(
                f"{file} is not a whole BVH file of the kind that can be read ({cause}). Export it with the "
                "root's channels as X, Y and Z position and three rotations, and rotations alone for other joints"
            ) from None
    if not 0 < parsed.frame_time < 10:
        raise InputError(f"{file} has the frame time {parsed.frame_time}; correct it")
    position = {id(node): k for k, node in enumerate(parsed.nodes)}
    parents = tuple(position.get(id(node.parent), -1) for node in parsed.nodes)
    rotations = np.zeros((parsed.frame_count, len(parents), 3))
    rotations[:, _moving(parsed)] = parsed.to_axisangle()[1]
    with located(file):
        arrays.reals("the root's positions", parsed.root_pos)
        skeleton = Skeleton(parents, tuple(tuple(map(float, node.offset)) for node in parsed.nodes))
        return Bvh(skeleton, Clip(rotations), float(parsed.frame_time), parsed, text)


def _moving(parsed: Any) -> list[int]:
    return [k for k, node in enumerate(parsed.nodes) if not node.is_end_site()]

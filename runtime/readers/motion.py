"""Motion capture: BVH, and the exponential-map files of the CMU and Human3.6M benchmarks."""

from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items import arrays
from graphkiln.runtime.items.skeleton import Clip, Skeleton
from graphkiln.runtime.readers.bvh import FRAMES, Joint, parse_bvh
from graphkiln.runtime.readers.text.cells import require_decoded
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.matrices import read_table

RATE_TOLERANCE = 0.05  # Exporters round the frame time: 0.008 stands for 1/120.
_STILL = 0.05  # A joint that slides by less than this share of the mean bone's length is at rest.


def read_exponential_map(file: File) -> Clip:
    """Read a benchmark's file. A row is the root's position, and then a rotation vector for each joint.

    The file's rotations act on row vectors, so they are negated here.
    """
    table = read_table(file, whole=False, items=True)
    if not len(table) or table.shape[1] % 3 or table.shape[1] < 9:
        raise InputError(f"{file} has {len(table)} rows of {table.shape[1]}; a frame is 3 numbers, and 3 a joint")
    with located(file):
        return Clip(-table[:, 3:].reshape(len(table), -1, 3))


@dataclass(frozen=True)
class Bvh:
    skeleton: Skeleton
    clip: Clip
    frame_seconds: float
    parsed: Any  # pybvh's own object.
    text: str
    joints: list[Joint]
    frames: np.ndarray  # As the file has them.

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

        def onward(path: np.ndarray) -> np.ndarray:
            return path[-1] + times[:, None] * (path[-1] - path[-1 - 4 * stride]) / (4 * stride)

        positions, known = self.parsed.to_axisangle()
        keys = np.concatenate([known[-1:], future[:, _moving(self.parsed)]])
        keys[:, 0] = known[-1, 0]
        times = np.arange(1, len(future) * stride + 1)
        before, share = (times - 1) // stride, (((times - 1) % stride + 1) / stride)[:, None, None]
        rotations = (1 - share) * keys[before] + share * keys[before + 1]
        path = onward(positions)
        blank = pybvh.Bvh(self.parsed.nodes, path, np.zeros_like(rotations), self.frame_seconds, world_up="+y")
        angles = np.degrees(blank.from_axisangle(path, rotations).joint_angles)
        added = np.tile(self.frames[-1], (len(path), 1))
        for joint in self.joints[: _carriers(self.joints)]:
            joint.write(added, "position", "xyz", onward(joint.read(self.frames, "position", "xyz", [0] * 3)))
        for k, joint in enumerate(joint for joint in self.joints if not joint.end_site):
            joint.write(added, "rotation", joint.order, angles[:, k])
        for joint in self.joints:
            require_decoded("the joint's name", joint.name)
        # The user's own text is kept as it is, joint names and all.
        stream.write(FRAMES.sub(f"Frames: {len(known) + len(path)}", self.text.rstrip(), count=1).encode() + b"\n")
        np.savetxt(stream, added, "%.6f")


def read_bvh(file: File) -> Bvh:
    from pybvh import Bvh as Motion
    from pybvh.bvhnode import BvhEndSite, BvhJoint, BvhRoot

    joints, frames, frame_seconds, text = parse_bvh(file)
    with located(file):
        arrays.reals("the frames", frames)
        arrays.reals("the offsets", [joint.offset for joint in joints])
        offsets = _offsets(joints, frames)
        skeleton = Skeleton(tuple(joint.parent for joint in joints), tuple(map(tuple, offsets)))
    nodes: list[Any] = [BvhRoot("0", offsets[0], list("XYZ"), list(joints[0].order.upper()), [], None)]
    for k, joint in list(enumerate(joints))[1:]:
        parent, order = nodes[joint.parent], list(joint.order.upper())
        own = (str(k), offsets[k])
        nodes.append(BvhEndSite(*own, parent) if joint.end_site else BvhJoint(*own, order, [], parent))
        parent.children = [*parent.children, nodes[-1]]
    angles = [joint.read(frames, "rotation", joint.order, [0] * 3) for joint in joints if not joint.end_site]
    path = joints[0].read(frames, "position", "xyz", [0] * 3)
    parsed = Motion(nodes, path, np.radians(np.stack(angles, axis=1)), frame_seconds, world_up="+y")
    rotations = np.zeros((len(frames), len(joints), 3))
    rotations[:, _moving(parsed)] = parsed.to_axisangle()[1]
    return Bvh(skeleton, Clip(rotations), frame_seconds, parsed, text, joints, frames)


def _offsets(joints: list[Joint], frames: np.ndarray) -> list[list[float]]:
    """Each joint's offset. Below the root, constant position channels replace it, unless they are zeros.

    A joint that slides or is scaled is refused.
    """
    offsets = [joint.offset or [] for joint in joints]
    slides = dict.fromkeys(range(len(joints)), 0.0)
    for k, joint in enumerate(joints):
        if (np.abs(joint.read(frames, "scale", "xyz", [1] * 3) - 1) > 0.01).any():
            raise InputError(f"the joint {joint.name!r} is scaled, which would be lost; export it without scale")
        positions = joint.read(frames, "position", "xyz", offsets[k])
        slides[k] = float(np.ptp(positions, axis=0).max()) if k else 0.0
        still = slides[k] <= _STILL * np.linalg.norm(positions[0])
        if k and still and positions[0].any() and not np.allclose(positions[0], offsets[k], atol=1e-3):
            offsets[k] = positions[0].tolist()
    slides |= dict.fromkeys(range(_carriers(joints)), 0.0)
    k = max(slides, key=slides.__getitem__)
    if slides[k] > _STILL * np.linalg.norm(offsets, axis=1).mean():
        raise InputError(
            f"the joint {joints[k].name!r} slides by {slides[k]:.3g}, which would be lost; export rotations only"
        )
    return offsets


def _carriers(joints: list[Joint]) -> int:
    """How many of the first joints have the whole body below them, as the hips have under a root on the floor."""
    return 1 + min((joint.parent for k, joint in enumerate(joints) if joint.parent != k - 1), default=0)


def _moving(parsed: Any) -> list[int]:
    return [k for k, node in enumerate(parsed.nodes) if not node.is_end_site()]

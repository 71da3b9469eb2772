"""A skeleton, its kinematics, and a clip of its motion."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items import arrays

_CROSS = np.cross(np.eye(3), np.eye(3)[:, None]).reshape(3, 9)  # From a vector to its cross product's matrix.


@dataclass(frozen=True)
class Skeleton:
    """Joint 0 is the root, and a parent comes before its children. An end site counts as a joint."""

    parents: tuple[int, ...]
    offsets: tuple[tuple[float, ...], ...]  # From the parent, at rest.

    def __post_init__(self) -> None:
        ordered = self.parents[:1] == (-1,) and all(0 <= p < j for j, p in enumerate(self.parents) if j)
        if not ordered or len(self.parents) < 2 or [len(offset) for offset in self.offsets] != [3] * len(self.parents):
            raise InputError("a skeleton needs a root first, each parent before its children, and an offset for each")
        arrays.reals("the offsets", self.offsets)

    def require_alike(self, other: "Skeleton") -> None:
        """Bones may differ in length. If they point elsewhere at rest, the same rotations mean another pose."""
        if other.parents != self.parents:
            raise InputError(
                f"its skeleton of {len(other.parents)} joints is not the model's, of {len(self.parents)}; "
                "a model is for clips of one skeleton"
            )
        ours, theirs = np.array(self.offsets)[1:].ravel(), np.array(other.offsets)[1:].ravel()
        if ours @ theirs < 0.95 * np.linalg.norm(ours) * np.linalg.norm(theirs):
            raise InputError(
                "its skeleton has another rest pose than the model's; a model is for clips of one skeleton"
            )

    def positions(self, rotations: np.ndarray) -> np.ndarray:
        """(..., joints, 3) rotation vectors -> positions, leaving out the root's own rotation and position."""
        links = np.zeros((len(self.parents), *rotations.shape[:-2], 4, 4))  # From each joint's frame to its parent's.
        by_frame = np.moveaxis(links, 0, -3)
        by_frame[..., :3, :3], by_frame[..., :3, 3], links[..., 3, 3] = matrices(rotations), self._bones, 1
        links[0] = np.eye(4)
        for joints, parents in self._generations:
            links[joints] = links[parents] @ links[joints]
        return by_frame[..., :3, 3].copy()

    @cached_property
    def _bones(self) -> np.ndarray:
        return np.array(self.offsets)

    @cached_property
    def _generations(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The joints at each depth below the root's children, and their parents."""
        depths = np.zeros(len(self.parents), int)
        for joint, parent in list(enumerate(self.parents))[1:]:
            depths[joint] = depths[parent] + 1
        levels = (np.flatnonzero(depths == depth) for depth in range(2, depths.max() + 1))
        return [(joints, np.array(self.parents)[joints]) for joints in levels]


@dataclass(frozen=True, eq=False)
class Clip:
    """`rotations` (frames, joints, 3): each joint's rotation from its parent, as axis times angle in radians."""

    rotations: Any

    def __post_init__(self) -> None:
        rotations = arrays.reals("rotations", self.rotations)
        if rotations.ndim != 3 or rotations.shape[2] != 3:
            raise InputError(f"rotations has shape {rotations.shape}, but must be (frames, joints, 3)")
        object.__setattr__(self, "rotations", rotations)


def matrices(vectors: np.ndarray) -> np.ndarray:
    """Rodrigues' formula, for column vectors: (..., 3) -> (..., 3, 3)."""
    half = np.sqrt((vectors * vectors).sum(axis=-1)).clip(min=1e-20)[..., None, None] / 2
    cross, ratio = (vectors @ _CROSS).reshape(*vectors.shape, 3), np.sin(half) / half
    return np.eye(3) + ratio * np.cos(half) * cross + ratio * ratio / 2 * (cross @ cross)


def euler_angles(vectors: np.ndarray) -> np.ndarray:
    """The angles in which the benchmarks measure their angle error."""
    r = matrices(vectors)
    y = -np.arcsin(r[..., 2, 0].clip(-1, 1))
    return np.stack([np.arctan2(r[..., 2, 1], r[..., 2, 2]), y, np.arctan2(r[..., 1, 0], r[..., 0, 0])], axis=-1)

"""A skeleton, its kinematics, and a clip of its motion."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items import arrays

_CROSS = np.cross(np.eye(3), np.eye(3)[:, None]).reshape(3, 9)  # From a vector to its cross product's matrix.
_SIGNS = np.array([-1, 1], complex)[:, None, None]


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
        """Refuse another skeleton. Bones may differ in length, but not in their direction at rest.

        With other directions, the same rotations would mean another pose.
        """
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
        # A rotation is the complex matrix [[a, -b*], [b, a*]], of which this keeps (a, b), by joint and then by frame.
        x, y, z = vectors = rotations.reshape(-1, len(self.parents), 3).T.copy()
        half = np.sqrt((vectors * vectors).sum(axis=0)) / 2
        vectors *= np.sin(half) / np.maximum(2 * half, 1e-300)
        turns = np.empty((2, *half.shape), complex)
        turns.real[0], turns.imag[0], turns.real[1], turns.imag[1] = np.cos(half), -z, y, -x
        turns[0, 0], turns[1, 0] = 1, 0
        jumps, across, along, lineage = self._tree
        for ancestors in jumps:  # Each doubles the generations that a joint's rotation takes in.
            above = turns.take(ancestors, axis=1)
            turns = above * turns[0] + above[::-1].conj() * (turns[1] * _SIGNS)
        a, b = turns.take(jumps[0], axis=1)
        back, turned = a.conj(), b * across.conj()
        bones = np.empty((*half.shape, 3))
        bones[..., :2].view(complex)[..., 0] = back * (2 * along * b + back * across) - b * turned
        bones[..., 2] = (2 * a * (along * back - turned)).real - along
        found = lineage @ bones.reshape(len(bones), -1)
        return found.reshape(bones.shape).swapaxes(0, 1).reshape(rotations.shape)

    @cached_property
    def _tree(self) -> tuple[list[np.ndarray], np.ndarray, np.ndarray, np.ndarray]:
        """Each joint's ancestors 1, 2, 4 ... generations up; its bone's x + iy and z; and the bones that lead to it."""
        jumps, lineage = [np.maximum(self.parents, 0)], np.zeros((len(self.parents),) * 2)
        while (further := jumps[-1][jumps[-1]])[jumps[0]].any():
            jumps.append(further)
        for joint, parent in list(enumerate(self.parents))[1:]:
            lineage[joint], lineage[joint, joint] = lineage[parent], 1
        x, y, z = np.array(self.offsets).T[..., None]
        return jumps, x + 1j * y, z, lineage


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

"""The motion benchmarks' takes, skeletons and test windows, by the protocol of Mao et al. (ICCV 2019)."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.skeleton import Skeleton
from graphkiln.runtime.readers.motion import RATE_TOLERANCE, read_bvh, read_exponential_map
from graphkiln.runtime.readers.text.files import File, files_in

_SEED = 1234567890
_BVH_RATE = 60  # BVH takes are thinned to about this many frames a second.

# Human3.6M's tree, and each bone's axis and length in millimetres, as published with Martinez et al. (CVPR 2017).
_H36M_PARENTS = (
    -1, 0, 1, 2, 3, 4, 0, 6, 7, 8, 9, 0, 11, 12, 13, 14,
    12, 16, 17, 18, 19, 20, 19, 22, 12, 24, 25, 26, 27, 28, 27, 30,
)  # fmt: skip
_H36M_AXES = "xxyyzzxyyzzyyyyyyyyyyzyyyyyyyzyy"
_H36M_LENGTHS = (
    0, -132.948591, -442.894612, -454.206447, 162.767078, 74.999437, 132.948826, -442.894413, -454.20659, 162.767426,
    74.999948, 0.1, 233.383263, 257.077681, 121.134938, 115.002227, 257.077681, 151.034226, 278.882773, 251.733451,
    0, 99.999627, 100.000188, 0, 257.077681, 151.031437, 278.892924, 251.72868, 0, 99.999888, 137.499922, 0,
)  # fmt: skip
H36M = Skeleton(
    _H36M_PARENTS,
    tuple(tuple(float(n) * (own == axis) for axis in "xyz") for own, n in zip(_H36M_AXES, _H36M_LENGTHS, strict=True)),
)
_H36M_PARTS = {"s5": "test", "s11": "validation"}


@dataclass(frozen=True)
class Take:
    part: str  # train, validation or test.
    action: str
    file: File
    rotations: np.ndarray  # (frames, joints, 3), at the file's own rate.


@dataclass(frozen=True)
class Recordings:
    protocol: str  # cmu, h36m or bvh.
    skeleton: Skeleton
    frame_seconds: float
    stride: int  # The model takes every stride-th frame of a file.
    takes: list[Take]

    def test_windows(self, past: int, future: int, *, every: bool = False) -> Iterator[tuple[str, np.ndarray]]:
        """Each window's action, and its rotations (past + future, joints, 3), by the protocol or for `every` start."""
        by_action = defaultdict(list)
        for take in self.takes:
            if take.part == "test":
                by_action[take.action].append((take.file, take.rotations[:: self.stride]))
        for action, takes in sorted(by_action.items()):
            rng = np.random.RandomState(_SEED)
            if every or self.protocol == "bvh":
                step = 1 if every else past
                cuts = [(file, r, cut) for file, r in takes for cut in range(past, len(r) - future + 1, step)]
            else:  # Eight windows: from the action's one take, or from its two in turn.
                low, margin = (0, 75) if self.protocol == "cmu" else (16, 150)
                chosen = [takes[k % len(takes)] for k in range(8)]
                cuts = [(file, r, rng.randint(low, max(low + 1, len(r) - margin)) + 50) for file, r in chosen]
            for file, rotations, cut in cuts:
                if cut < past or cut + future > len(rotations):
                    raise InputError(f"{file} is too short for the protocol's windows of {past} and {future} frames")
                yield action, rotations[cut - past : cut + future]


def read_recordings(path: Path | None) -> Recordings:
    """BVH files; or CMU's SPLIT/ACTION/ACTION_N.txt with a skeleton.json; or Human3.6M's S*/ACTION_N.txt."""
    if path is None:
        raise InputError("this task needs motion capture; pass --data with BVH files, or the CMU or Human3.6M folder")
    files = files_in(path)
    if bvh := [file for file in files if file.key.suffix == ".bvh"]:
        return _bvh_recordings(bvh)
    texts = [file for file in files if re.fullmatch(r".+_\d+\.txt", file.key.name)]
    if h36m := [file for file in texts if re.fullmatch(r"s\d+", file.key.parent.name)]:
        parts = {file: _H36M_PARTS.get(file.key.parent.name, "train") for file in h36m}
        return Recordings("h36m", H36M, 1 / 25, 2, _takes(parts, H36M))
    cmu = {file: part for file in texts if (part := file.key.parent.parent.name) in ("train", "test")}
    skeleton_file = next((file for file in files if file.key.name == "skeleton.json"), None)
    if not cmu or skeleton_file is None:
        raise InputError(
            f"{path} holds no BVH files, no Human3.6M subjects (S1/walking_1.txt), and no CMU takes "
            "(train/walking/walking_1.txt) with a skeleton.json"
        )
    skeleton = _read_skeleton(skeleton_file)
    return Recordings("cmu", skeleton, 1 / 60, 2, _takes(cmu, skeleton))


def _takes(parts: dict[File, str], skeleton: Skeleton) -> list[Take]:
    takes = []
    for file, part in sorted(parts.items(), key=lambda pair: pair[0].key):
        rotations = read_exponential_map(file).rotations
        if rotations.shape[1] != len(skeleton.parents):
            raise InputError(f"{file} has {rotations.shape[1]} joints, and the skeleton {len(skeleton.parents)}")
        takes.append(Take(part, file.key.stem.rpartition("_")[0], file, rotations))
    return takes


def _read_skeleton(file: File) -> Skeleton:
    text = "".join(line for _, line in file.lines())
    with located(file):
        try:
            found = json.loads(text)
            offsets = np.array(found["offset"], np.float64) * found.get("scale", 1)
            return Skeleton(tuple(map(int, found["parent"])), tuple(map(tuple, offsets.tolist())))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"it must hold `parent`, `offset` and perhaps `scale` ({error})") from None


def _bvh_recordings(files: list[File]) -> Recordings:
    """Files in a folder called test are the test set."""
    read = {file: read_bvh(file) for file in files}
    first = read[files[0]]
    for file, bvh in read.items():
        with located(file):
            first.skeleton.require_alike(bvh.skeleton)
        if abs(bvh.frame_seconds / first.frame_seconds - 1) > RATE_TOLERANCE:
            raise InputError(f"{file} and {files[0]} differ in frame rate; resample them to one")
    stride = max(1, round(1 / (_BVH_RATE * first.frame_seconds)))
    takes = [
        Take("test" if file.key.parent.name == "test" else "train", file.key.stem, file, bvh.clip.rotations)
        for file, bvh in read.items()
    ]
    return Recordings("bvh", first.skeleton, stride * first.frame_seconds, stride, takes)

"""Motion prediction: a clip's last frames in, and its next ones out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.skeleton import Clip, Skeleton, euler_angles
from graphkiln.runtime.readers.motion import read_bvh, read_exponential_map
from graphkiln.runtime.readers.text.files import File, files_in
from graphkiln.runtime.readers.text.json_lines import read_json_lines
from graphkiln.runtime.readers.text.records import ReadOptions, Record, attempt, checked
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.tensors import Dims, Layout, Tensors, TensorSpec

REPORTED_FRAMES = (2, 4, 8, 10, 14, 25)  # Mao et al.'s, which they call 80 to 1000 ms.


@dataclass(frozen=True)
class MotionCodec(Codec):
    """A pose is (joints, 6): each joint's rotation vector, then its position. The root's own motion is left out."""

    name: ClassVar[str] = "motion"
    Item: ClassVar[type[Any]] = Clip
    skeleton: Skeleton
    frame_seconds: float
    past: int
    future: int

    @cached_property
    def forms(self) -> dict[str, Layout]:
        return {"clip": {"poses": TensorSpec("float32", (self.past, len(self.skeleton.parents), 6))}}

    @cached_property
    def output(self) -> TensorSpec:
        return TensorSpec("float32", (self.future, len(self.skeleton.parents), 6))

    def poses(self, rotations: np.ndarray) -> np.ndarray:
        poses = np.concatenate([rotations, self.skeleton.positions(rotations)], axis=-1)
        poses[..., 0, :] = 0
        return poses

    def accept(self, item: Any) -> Clip:
        frames, joints, _ = super().accept(item).rotations.shape
        if frames < self.past or joints != len(self.skeleton.parents):
            raise InputError(
                f"the clip has {frames} frames of {joints} joints at the model's rate; "
                f"it needs at least {self.past} frames of {len(self.skeleton.parents)}, end sites included"
            )
        return item

    def encode(self, item: Clip) -> Tensors:
        return {"poses": self.poses(item.rotations[-self.past :])}

    def offset(self, item: Clip) -> np.ndarray:
        """The network predicts the change from the last frame."""
        return self.poses(item.rotations[-1])

    def finish(self, item: Clip, dims: Dims, padded: np.ndarray, encoded: Tensors | None = None) -> np.ndarray:
        return np.asarray(padded + (encoded["poses"][-1] if encoded else self.offset(item)))

    def errors(self, outputs: Sequence[np.ndarray], targets: Sequence[Any]) -> dict[str, float]:
        """At each reported frame, the joints' mean distance and the norm of the errors in all Euler angles.

        The targets are the true rotations.
        """
        frames = [frame for frame in REPORTED_FRAMES if frame <= self.future] or [self.future]
        ours, truth = (
            np.asarray(outputs)[:, np.subtract(frames, 1)],
            self.poses(np.asarray(targets)[:, np.subtract(frames, 1)]),
        )
        position = np.linalg.norm(ours[..., 3:] - truth[..., 3:], axis=-1).mean(axis=(0, 2))
        angle = np.linalg.norm(euler_angles(ours[..., :3]) - euler_angles(truth[..., :3]), axis=(2, 3)).mean(axis=0)
        errors = {"position": position.tolist(), "angle": angle.tolist()}
        return {f"{name}_{frame}": e for name, own in errors.items() for frame, e in zip(frames, own, strict=True)}

    def trivial_outputs(self, items: Sequence[Clip], targets: Sequence[Any]) -> list[np.ndarray]:
        return [np.tile(self.offset(item), (self.future, 1, 1)) for item in items]

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"rotation": outputs[..., :3].tolist(), "position": outputs[..., 3:].tolist()}

    def read(self, path: Path, options: ReadOptions) -> Iterator[Record]:
        """Each file is a clip, to be continued from its last frame."""
        options.allow("motion")
        return checked(self._clips(path), path, options)

    def _clips(self, path: Path) -> Iterator[Record]:
        for file in files_in(path):
            if file.key.suffix in (".bvh", ".txt", ".csv"):
                found = attempt(self._clip, file)
                clip, fields = (found, {}) if isinstance(found, InputError) else found
                yield Record(clip, None, file.key.name, str(file), fields)
            elif file.key.suffix == ".jsonl":
                yield from read_json_lines(file, Clip)

    def _clip(self, file: File) -> tuple[Clip, dict[str, Any]]:
        if file.key.suffix != ".bvh":  # The benchmarks use every second row.
            return Clip(read_exponential_map(file).rotations[::-2][::-1]), {}
        bvh = read_bvh(file)
        self.skeleton.require_alike(bvh.skeleton)
        return Clip(bvh.clip.rotations[:: -bvh.stride(self.frame_seconds)][::-1]), {"bvh": bvh}

    def dump_item(self, item: Clip) -> dict[str, Any]:
        return {"rotations": item.rotations[-self.past :].tolist()}

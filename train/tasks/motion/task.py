"""Human motion prediction with FGNN (the paper's section 4.3)."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from graphkiln.runtime.errors import InputError, located
from graphkiln.runtime.items.skeleton import Clip
from graphkiln.runtime.readers.motion import RATE_TOLERANCE
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.schema import require
from graphkiln.runtime.tasks.factors.tables import factor_tables
from graphkiln.runtime.tasks.motion.codec import MotionCodec
from graphkiln.runtime.tasks.motion.config import MotionConfig
from graphkiln.runtime.tasks.tensors import Dims
from graphkiln.train.data.batches import Batch, Collator, structure_inputs
from graphkiln.train.data.splits import Splits, fingerprint, leave_out_seen
from graphkiln.train.networks.base import Network
from graphkiln.train.networks.fgnn.layer import EdgeKind
from graphkiln.train.networks.fgnn.network import fgnn_cost
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import Experiment, Predict, Score, Task, seen_by
from graphkiln.train.tasks.motion.body_parts import body_parts, bones, mirror_partners
from graphkiln.train.tasks.motion.data import Recordings, read_recordings
from graphkiln.train.tasks.motion.network import Forecaster, Forecasters

_MOST_WINDOWS = 256  # For a parity check or a comparison. Each window is large.
_ANGLE_WEIGHT = 0.2  # The weight of the rotations' error in the loss. The positions' error has the weight 1.


@dataclass(frozen=True)
class MotionData:
    past: int = 10
    future: int = 25
    mirror: bool = True  # Train on mirror images too, if the skeleton is symmetric.
    speeds: tuple[float, ...] = (0.8, 0.9, 1.0, 1.1, 1.25)  # Each take is played at these.
    validation: float = 0.1  # Without validation takes, this share at the end of each long take is held out.
    # A few takes are soon memorised, so windows are varied in three ways. Each applies to a random half of them.
    blend: float = 0.5  # Each window is mixed with another, by a share of up to this.
    amplitude: float = 0.3  # A window's motion about its mean pose grows or shrinks by up to this share.
    posture: float = 0.3  # A window leans towards or away from a random pose, by a share with this deviation.
    windows_per_epoch: int = 6400

    def __post_init__(self) -> None:
        require(
            self.past >= 5 and self.future >= 1, "data.past and future", (self.past, self.future), "at least 5 and 1"
        )
        require(self.speeds and min(self.speeds) >= 0.1, "data.speeds", self.speeds, "at least 0.1")
        for name in ("blend", "amplitude", "posture"):
            require(0 <= getattr(self, name) <= 1, f"data.{name}", getattr(self, name), "from 0 to 1")
        require(0 < self.validation < 1, "data.validation", self.validation, "a share between 0 and 1")


@dataclass(frozen=True)
class MotionEvaluation:
    windows: Literal["protocol", "all"] = "protocol"  # Mao et al.'s eight for each action, or every one.
    split: Literal["auto", "all"] = "auto"  # "all" scores the test windows that training has met, too.


@dataclass(frozen=True)
class _Windows:
    """Random windows of the poses, which are all takes laid end to end."""

    poses: Tensor
    starts: np.ndarray
    chances: np.ndarray  # The probability of drawing each start.
    data: MotionData
    batch_size: int

    @property
    def steps(self) -> int:
        return max(1, self.data.windows_per_epoch // self.batch_size)

    def epoch(self, rng: np.random.Generator) -> Iterator[list[Batch]]:
        data, past, size = self.data, self.data.past, (3, self.batch_size)
        mean = self.poses.mean(dim=0)
        for _ in range(self.steps):
            frames = rng.choice(self.starts, size, p=self.chances)[..., None] + np.arange(past + data.future)
            (windows, others), postures = self.poses[frames[:2]], self.poses[frames[2, :, :1]]
            shares = np.stack(
                [
                    rng.uniform(0, data.blend, size[1]),
                    rng.uniform(-data.amplitude, data.amplitude, size[1]),
                    rng.normal(0, data.posture, size[1]),
                ]
            )
            blend, growth, lean = torch.from_numpy(shares * rng.integers(2, size=size)).float()[..., None, None, None]
            windows = windows.lerp(others, blend)
            growth = (1 + growth) / blend.hypot(1 - blend) - 1  # A mix moves less than its two parts do.
            windows += growth * (windows - windows.mean(dim=1, keepdim=True)) + lean * (postures - mean)
            yield [Batch({"poses": windows[:, :past]}, windows[:, past:] - windows[:, past - 1, None])]


@dataclass(frozen=True)
class MotionTask(Task):
    name: ClassVar[str] = MotionCodec.name
    ModelSettings: ClassVar[type[Any]] = MotionConfig
    DataSettings: ClassVar[type[Any]] = MotionData
    EvaluationSettings: ClassVar[type[Any]] = MotionEvaluation
    selection: ClassVar[tuple[str, ...]] = ()  # The last epoch is kept. A few held-out windows choose worse ones.

    model: MotionConfig
    encoding: MotionCodec
    scopes: tuple[tuple[int, ...], ...]
    mean: tuple[tuple[float, ...], ...]  # Of each joint's six channels in training.
    deviation: tuple[tuple[float, ...], ...]

    @cached_property
    def codec(self) -> MotionCodec:
        return self.encoding

    @cached_property
    def structure(self) -> dict[str, Tensor]:
        return structure_inputs(factor_tables(self.scopes, len(self.mean)))

    def network(self) -> Network:
        _, factors, arity = self.structure["members"].shape
        scaling = torch.tensor(self.mean), torch.tensor(self.deviation)
        sizes = self.codec.past, self.codec.future
        members = [Forecaster(self.model, (factors, arity), *scaling, *sizes) for _ in range(self.model.members)]
        return Forecasters(members) if len(members) > 1 else members[0]

    @classmethod
    def prepare(cls, model: MotionConfig, data: MotionData, train: TrainSettings, path: Path | None) -> Experiment:
        found = read_recordings(path)
        codec = MotionCodec(found.skeleton, found.frame_seconds, data.past, data.future)
        length = data.past + data.future
        takes, held = _hold_out(found, data.validation, length * found.stride)
        actions = [take.action for take in found.takes if take.part == "train"]
        played = [
            (action, codec.poses(each).astype(np.float32))
            for action, take in zip(actions, takes, strict=True)
            for each in _augmented(take, found, data)
            if len(each) >= length
        ]
        if not played or not held:
            raise InputError(
                f"{path} has too little motion: it needs a take of {3 * length * found.stride} frames or more"
            )
        poses = np.concatenate([each for _, each in played])
        deviation = np.concatenate(
            [np.tile(np.sqrt(half.var(0).mean(1, keepdims=True)), 3) for half in np.split(poses, 2, 2)], 1
        )
        moments = (
            tuple(map(tuple, moment.round(4).tolist()))
            for moment in (poses.mean(0, np.float64), deviation.astype(float))
        )
        scopes = (body_parts if model.factors == "parts" else bones)(found.skeleton)
        task = cls(model, codec, tuple(map(tuple, scopes)), *moments)

        collator = Collator(
            codec, "clip", task.cost, lambda r: (codec.poses(r.target) - codec.offset(r.item)).astype(np.float32)
        )
        windows = [
            ("", t[s : s + length * found.stride : found.stride])
            for t in held
            for s in range(0, len(t) - length * found.stride + 1, 5)
        ]
        validation = collator.passes([collator.encode(record) for record in task._records(windows)])
        batches = _Windows(torch.from_numpy(poses), *_starts(played, length), data, train.batch_size)
        identity = fingerprint([Record(take) for take in takes])
        seen = seen_by(train.start_from).with_items([frame for take in (*takes, *held) for frame in _known_as(take)])
        return Experiment(task, batches, {"validation": validation}, identity, Splits(seen=seen))

    def loss(self, network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """The joints' mean position error, which evaluation reports, plus a small share of their rotation error."""
        output = network(self.with_structure(batch.inputs))
        angle, position = (output - batch.targets).unflatten(-1, (2, 3)).norm(dim=-1).flatten(0, -2).mean(dim=0)
        turn, reach = np.mean(self.deviation, axis=0)[[0, 3]]
        return position / reach + _ANGLE_WEIGHT * angle / turn, output

    def evaluate(
        self,
        predict: Predict,
        settings: MotionEvaluation,
        path: Path | None,
        options: ReadOptions,
        splits: Splits | None,
    ) -> Iterator[Score]:
        by_action = defaultdict(list)
        tested = self._test_windows(path, options, every=settings.windows == "all")
        last_frames = [Record(_known_as(window)[-1]) for _, window in tested]
        left_out, kept = leave_out_seen(last_frames, splits if settings.split == "auto" else None)
        for k in kept:
            by_action[tested[k][0]].append(tested[k])
        means = defaultdict(list)
        for action, windows in by_action.items():
            records = self._records(windows)
            items, targets = [record.item for record in records], [record.target for record in records]
            for method, outputs in (
                ("model", predict(records)),
                ("last frame", self.codec.trivial_outputs(items, targets)),
            ):
                means[method].append(self.codec.errors(outputs, targets))
                yield Score(method, len(records), means[method][-1], {"action": action} | left_out)
        for method, errors in means.items():
            mean = {name: float(np.mean([each[name] for each in errors])) for name in errors[0]}
            yield Score(method, sum(map(len, by_action.values())), mean, {"action": "mean"} | left_out)

    def _test_windows(self, path: Path | None, options: ReadOptions, *, every: bool) -> list[tuple[str, np.ndarray]]:
        if tested := list(
            self._recordings(path, options).test_windows(self.codec.past, self.codec.future, every=every)
        ):
            return tested
        raise InputError(f"{path} has no test takes; put them in a folder called test")

    def to_compare(self, path: Path, options: ReadOptions, count: int) -> list[Record]:
        windows = self._test_windows(path, options, every=True)
        return self._records(windows[:: -(-len(windows) // _MOST_WINDOWS)])

    def unseen(self, records: list[Record], splits: Splits) -> list[Record]:
        last_frames = [Record(_known_as(record.target)[-1]) for record in records]
        return [records[k] for k in leave_out_seen(last_frames, splits)[1]]

    def examples(self, path: Path | None, options: ReadOptions, count: int) -> list[Record]:
        found, length = self._recordings(path, options), self.codec.past + self.codec.future
        takes = [(take.action, take.rotations[1 :: found.stride]) for take in found.takes]
        windows = [(action, r[start : start + length]) for action, r in takes for start in range(len(r) - length + 1)]
        if not windows:
            raise InputError(f"{path} has no take of {length * found.stride + 1} frames or more")
        return self._records(windows[:: -(-len(windows) // min(count, _MOST_WINDOWS))])

    def cost(self, form: str, dims: Dims) -> float:
        return self.model.members * fgnn_cost(
            self.model, len(self.mean), [(len(self.scopes), self.structure["members"].numel(), EdgeKind())]
        )

    def invent(self, shapes: Sequence[Dims], count: int, rng: np.random.Generator) -> list[Record]:
        """Each joint swings about its mean rotation: in some clips gently, and in others far and fast."""
        mean, deviation = np.array(self.mean)[:, :3], np.array(self.deviation)[:, :3]
        sizes, speeds = rng.uniform(0.5, 2.5, (count, 1, 1, 1)), np.exp(rng.uniform(-4, -1, (count, 1, 1, 1)))
        phases = rng.uniform(0, 7, (count, 1, *mean.shape)) + speeds * np.arange(self.codec.past)[:, None, None]
        return [Record(Clip(mean + swing)) for swing in sizes * deviation * np.sin(phases)]

    def edge_cases(self, items: Sequence[Clip], shapes: Sequence[Dims]) -> Iterator[tuple[str, Clip]]:
        rotations = items[0].rotations
        yield "the rest pose", Clip(np.zeros_like(rotations))
        yield "standing still", Clip(np.broadcast_to(rotations[-1], rotations.shape))

    def _records(self, windows: Sequence[tuple[str, np.ndarray]]) -> list[Record]:
        past = self.codec.past
        return [Record(Clip(w[:past]), w[past:], k, f"{action} window {k}") for k, (action, w) in enumerate(windows)]

    def _recordings(self, path: Path | None, options: ReadOptions) -> Recordings:
        options.allow("motion")
        found = read_recordings(path)
        with located(path):
            self.codec.skeleton.require_alike(found.skeleton)
        stride = found.stride * self.codec.frame_seconds / found.frame_seconds
        if abs(stride - round(stride)) > RATE_TOLERANCE * stride:
            raise InputError(
                f"{path} has a frame rate that is no multiple of the model's {1 / self.codec.frame_seconds:.4g}"
            )
        return dataclasses.replace(found, stride=round(stride))


def _known_as(frames: np.ndarray) -> np.ndarray:
    """A window counts as trained on if its last frame was."""
    return frames.astype("<f4")


def _hold_out(found: Recordings, share: float, window: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Training and validation takes. The first row of a CMU or converted file is a rest pose, and is left out."""
    train, held = (
        [take.rotations[1:] for take in found.takes if take.part == part] for part in ("train", "validation")
    )
    if held:
        return train, held
    long = sorted(range(len(train)), key=lambda k: -len(train[k]))[: max(1, len(train) // 3)]
    for k in long:
        if len(train[k]) >= 3 * window - 1:
            cut = len(train[k]) - max(window, round(share * len(train[k])))
            held.append(train[k][cut:])
            train[k] = train[k][:cut]
    return train, held


def _augmented(take: np.ndarray, found: Recordings, data: MotionData) -> Iterator[np.ndarray]:
    """The take at the model's rate: at each speed, from each phase, and mirrored."""
    partner = mirror_partners(found.skeleton) if data.mirror else None
    for speed in data.speeds:
        for phase in range(found.stride):
            times = np.arange(phase, len(take) - 1, speed * found.stride)
            before = times.astype(int).clip(max=len(take) - 2)  # Rounding may carry the last time to the very end.
            played = take[before] + (times - before)[:, None, None] * (take[before + 1] - take[before])
            yield played
            if partner:
                yield played[:, partner] * [1, -1, -1]


def _starts(played: list[tuple[str, np.ndarray]], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Where a window can start, and how likely it is to be drawn.

    Every action is drawn as often. Within one, a take counts by the root of its length, since its windows overlap.
    """
    sizes = np.array([len(poses) for _, poses in played])
    windows, action = sizes - length + 1, np.unique([name for name, _ in played], return_inverse=True)[1]
    starts = np.concatenate([first + np.arange(n) for first, n in zip(sizes.cumsum() - sizes, windows, strict=True)])
    shares = np.sqrt(windows) / np.bincount(action, np.sqrt(windows))[action]
    return starts, np.repeat(shares / shares.sum() / windows, windows)

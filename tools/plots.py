"""Pictures of results. Matplotlib is imported only when one is asked for."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.skeleton import Clip
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.tasks.motion.codec import MotionCodec


def check_picture(file: Path | None, *, force: bool, suffixes: Sequence[str] = (".png", ".svg", ".pdf")) -> None:
    """Refuse the path before the work that is to be drawn."""
    if file is None:
        return
    if file.suffix.lower() not in suffixes:
        raise InputError(f"{file}: a picture must end in {', '.join(suffixes)}")
    check_target(file, force=force, folder=False)
    import matplotlib  # noqa: F401


@contextmanager
def panels(file: Path, count: int, columns: int = 3, size: tuple[float, float] = (4.4, 3.4)) -> Iterator[list[Any]]:
    """Axes in a grid, saved when the block ends. Users' text in them is never read as mathematics."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = min(columns, count)
    rows = -(-count // columns)
    with rc_context(
        {"text.parse_math": False, "axes.formatter.use_mathtext": False, "axes.grid": True, "grid.alpha": 0.3}
    ):
        figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
        with publish(file, force=True, folder=False) as draft:
            figure.savefig(draft, dpi=110)


def plot_curves(histories: Sequence[Sequence[dict[str, float]]], file: Path | None) -> None:
    """Each score by epoch; for several runs, their mean and a band of one standard deviation."""
    if file is None:
        return
    names = [name for name in histories[0][0] if all(name in epoch for run in histories for epoch in run)]
    series = {name: np.array([[epoch[name] for epoch in run] for run in histories]) for name in names}
    metrics = list(dict.fromkeys(name.partition("_")[2] for name in series))
    with panels(file, len(metrics)) as axes:
        for metric, axis in zip(metrics, axes, strict=True):
            for colour, part in enumerate(("train", "validation", "test")):
                if (values := series.get(f"{part}_{metric}")) is not None:
                    epochs, mean, deviation = np.arange(1, values.shape[1] + 1), values.mean(0), values.std(0)
                    axis.plot(epochs, mean, f"C{colour}.-", label=part)
                    axis.fill_between(epochs, mean - deviation, mean + deviation, color=f"C{colour}", alpha=0.15, lw=0)
            axis.set(xlabel="epoch", ylabel=metric.replace("_", " "))
            axis.legend()


def plot_scores(scores: Sequence[Any], file: Path | None) -> None:
    """A decoder's sweep as curves, with a panel for each burst level; molecules by target; or else bars."""
    if file is None:
        return
    if any(score.points for score in scores):
        return _plot_targets([score for score in scores if score.points], file)
    methods = list(dict.fromkeys(score.method for score in scores))
    if "snr_db" not in scores[0].condition:
        conditions = list(dict.fromkeys(", ".join(map(str, score.condition.values())) for score in scores))
        metric, width = next(iter(scores[0].metrics)), 0.8 / len(methods)
        with panels(file, 1) as [axis]:
            for k, method in enumerate(methods):
                heights = [score.metrics[metric] for score in scores if score.method == method]
                axis.bar(np.arange(len(heights)) - 0.4 + (k + 0.5) * width, heights, width, label=method)
            axis.set(xticks=range(len(conditions)), xticklabels=conditions, ylabel=metric.replace("_", " "))
            axis.legend(fontsize="small")
        return
    bursts = list(dict.fromkeys(score.condition["burst"] for score in scores))
    with panels(file, 2 * len(bursts), len(bursts)) as axes:
        for axis, (unit, burst) in zip(axes, itertools.product(("bit", "frame"), bursts), strict=True):
            for method in methods:
                own = [s for s in scores if (s.method, s.condition["burst"]) == (method, burst)]
                snr_db = [score.condition["snr_db"] for score in own]
                rate, low, high = ([s.metrics[f"{unit}_{name}"] for s in own] for name in ("error_rate", "low", "high"))
                axis.semilogy(snr_db, np.where(rate, rate, np.nan), ".-", label=method)
                axis.fill_between(snr_db, low, high, where=np.greater(low, 0), alpha=0.2, lw=0)
            axis.set(title=f"burst {burst:g}", xlabel="SNR (dB)", ylabel=f"{unit} error rate")
            axis.yaxis.set_major_formatter("{x:g}")
            axis.yaxis.set_minor_formatter("")
        axes[0].legend(fontsize="small")


def _plot_targets(scores: Sequence[Any], file: Path) -> None:
    """A panel for each target: ROC curves for an assay, and otherwise the answers against the measurements."""
    from graphkiln.train.tasks.graphs.measures import roc_counts

    targets = list(dict.fromkeys(score.condition["target"] for score in scores))
    with panels(file, len(targets), size=(4.2, 4.2)) as axes:
        for score in scores:
            axis, found = axes[targets.index(score.condition["target"])], score.metrics
            if "roc_auc" in found:
                false, true = (counts / max(1, counts[-1]) for counts in roc_counts(*score.points))
                axis.plot(false, true, label=f"{score.method}: ROC-AUC {found['roc_auc']:.3f}")
                axis.set(xlabel="false positive rate", ylabel="true positive rate")
            else:
                label = f"{score.method}: RMSE {found['rmse']:.3g}, R² {found['r2']:.3f}"
                axis.plot(*score.points, ".", alpha=0.6, label=label)
                axis.set(xlabel="measured", ylabel="predicted")
        for axis, target in zip(axes, targets, strict=True):
            limits = min(axis.get_xlim()[0], axis.get_ylim()[0]), max(axis.get_xlim()[1], axis.get_ylim()[1])
            axis.plot(limits, limits, "0.5", lw=0.8)
            axis.set(title=target, xlim=limits, ylim=limits)
            axis.legend(fontsize="small")


def plot_motion(codec: MotionCodec, clip: Clip, predicted: np.ndarray, file: Path) -> None:
    """Every third pose from the side and from the front: the given ones in grey, the predicted ones in colour."""
    poses = np.concatenate([codec.encode(clip)["poses"], predicted])[..., 3:]
    joints, parents = np.arange(1, poses.shape[1]), np.array(codec.skeleton.parents[1:])
    with panels(file, 2, columns=1, size=(12, 2.6)) as axes:
        for axis, (title, across) in zip(axes, (("side", 2), ("front", 0)), strict=True):
            step = 0.8 * np.ptp(poses[..., across]) + 0.05 * np.ptp(poses)
            frames = range((codec.past - 1) % 3, len(poses), 3)
            for k, frame in enumerate(frames):
                ends = poses[frame, [parents, joints]]
                axis.plot(ends[..., across] + k * step, ends[..., 1], "0.5" if frame < codec.past else "C0", lw=1.5)
            labels = [f"{frame - codec.past + 1:+}" for frame in frames]
            axis.set(aspect="equal", ylabel=title, yticks=[], xticks=step * np.arange(len(frames)), xticklabels=labels)
        axes[-1].set_xlabel("frames from the last given one")

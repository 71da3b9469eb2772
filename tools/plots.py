"""Pictures of results. Matplotlib is imported only when one is asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.runtime.atomic import check_target, publish
from graphkiln.runtime.errors import InputError


def check_picture(file: Path | None, *, force: bool, suffixes: Sequence[str] = (".png", ".svg", ".pdf")) -> None:
    """Refuse the path before the work that is to be drawn."""
    if file is None:
        return
    if file.suffix.lower() not in suffixes:
        raise InputError(f"{file}: a picture must end in {', '.join(suffixes)}")
    check_target(file, force=force, folder=False)
    import matplotlib  # noqa: F401


@contextmanager
def panels(file: Path, count: int, columns: int = 3) -> Iterator[list[Any]]:
    """Axes in a grid, saved when the block ends. Users' text in them is never read as mathematics."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = min(columns, count)
    rows = -(-count // columns)
    with rc_context(
        {"text.parse_math": False, "axes.formatter.use_mathtext": False, "axes.grid": True, "grid.alpha": 0.3}
    ):
        figure = Figure((4.4 * columns, 3.4 * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
        with publish(file, force=True, folder=False) as draft:
            figure.savefig(draft, dpi=110)


def plot_curves(histories: Sequence[Sequence[dict[str, float]]], file: Path | None) -> None:
    """Each score by epoch; for several runs, their mean and a band of one standard deviation."""
    if file is None:
        return
    series = {name: np.array([[epoch[name] for epoch in run] for run in histories]) for name in histories[0][0]}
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

"""Write the table of tasks, backends and precisions into serving.md: `.venv/bin/python docs/support_table.py`.

It asks the code. Each backend says which precisions it takes, and is given a small bundle of each kind of task.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch

from graphkiln.export import export
from graphkiln.export.packed.tasks import packed_task
from graphkiln.runtime import GraphkilnError
from graphkiln.runtime.backends import BACKENDS, backend_class
from graphkiln.runtime.backends.native.cuda.backend import open_program
from graphkiln.runtime.backends.native.cuda.tiles import default_tiling
from graphkiln.runtime.store.bundle import PRECISIONS, Bundle, open_bundle
from graphkiln.runtime.tasks.plain import plain_form
from graphkiln.train.checkpoint import read_checkpoint

PAGE, STORED = Path(__file__).with_name("serving.md"), Path(__file__).parents[1] / "tests/formats/9681b7c"
# What each backend first does with a bundle. The rest run its ONNX files, which every bundle has.
FIRST_STEPS: dict[str, Callable[[Bundle], object]] = {
    "native-cpu": Bundle.program,
    "native-cuda": lambda bundle: open_program(bundle, "fp32", default_tiling("fp32")),
    "inductor-cpu": lambda bundle: read_checkpoint(bundle.path),
    "inductor-cuda": lambda bundle: read_checkpoint(bundle.path),
}


def works(step: Callable[..., object], given: object) -> bool:
    try:
        step(given)
    except GraphkilnError:
        return False
    return True


def precisions_of(backend: str) -> list[str]:
    """On a GPU from Ampere on."""
    with (
        patch("graphkiln.runtime.backends.tensorrt.runner.Driver") as driver,
        patch("torch.cuda.get_device_capability", return_value=(8, 0)),
    ):
        driver().capability.return_value = 8, 0
        return [each for each in PRECISIONS if works(backend_class(backend).check_precision, each)]


def table(bundles: dict[str, Bundle]) -> str:
    def row(name: str, precisions: list[str], step: Callable[[Bundle], object]) -> str:
        lacking = " and ".join(task for task, bundle in bundles.items() if not works(step, bundle))
        return f"| {name} | {', '.join(precisions)} | {f'all but {lacking}' if lacking else 'all'} |"

    def packs(bundle: Bundle) -> object:
        return packed_task(bundle, ())

    def is_one_file(bundle: Bundle) -> object:
        return plain_form(bundle.codec, bundle.largest, bundle.manifest.smallest)

    rows = [
        row(f"`{name}`", precisions_of(name), (lambda bundle: None) if BACKENDS[name].onnx else FIRST_STEPS[name])
        for name in sorted(BACKENDS, key=lambda name: (BACKENDS[name].gpu, -BACKENDS[name].speed))
    ]
    rows.append(row("[the C library](c.md)", precisions_of("native-cpu"), packs))
    rows.append(row("[one ONNX file](onnx.md)", list(PRECISIONS), is_one_file))
    return "\n".join(["| backend | precisions | tasks |", "| --- | --- | --- |", *rows])


def page() -> str:
    bundles = {f"`{path.parent.name}`": open_bundle(path) for path in sorted(STORED.glob("*/model.kiln"))}
    with tempfile.TemporaryDirectory() as folder:
        export(torch.nn.Linear(2, 2), [torch.eye(2), -torch.ones(2, 2)], out=(own := Path(folder, "own")), batch=1)
        text = table(bundles | {"your own module": open_bundle(own)})
    return re.sub(r"(?s)(?<=<!-- support table -->\n).*?(?=<!-- end -->)", text + "\n", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

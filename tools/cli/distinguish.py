"""`graphkiln distinguish`: which graphs a test tells apart."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from graphkiln.tools import options as flags
from graphkiln.tools.console import print_json, progress, say

_SHOWN = 10


def distinguish(
    file: Annotated[Path, Argument(help="A file of graphs, in graph6 or any other format that graphkiln reads.")],
    test: Annotated[
        str,
        Option(
            metavar="NAME",
            help="The test to apply: 1-wl, 2-wl, 3-wl, 2-fwl, 3-fwl, or the folder of a PPGN checkpoint.",
        ),
    ],
    all_pairs: Annotated[
        bool,
        Option(
            "--all-pairs",
            help="Compare every graph with every other. By default the first is compared with the second, the third "
            "with the fourth, and so on.",
        ),
    ] = False,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    json: flags.Json = False,
) -> None:
    """Count the pairs of graphs that a test tells apart.

    The test is a Weisfeiler-Leman (WL) test of isomorphism, or a PPGN.
    """
    from graphkiln.train.tasks.graphs.expressiveness.separation import distinguish as run

    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    with progress() as report:
        found = run(file, test, options, all_pairs=all_pairs, report=report)
    if json:
        return print_json(found)
    left = found.pairs - found.distinguished
    say(f"{found.test} distinguishes {found.distinguished} of {found.pairs} pairs, and leaves {left}")
    if left:
        say("left: " + ", ".join(map(str, found.undistinguished[:_SHOWN])) + (", ..." if left > _SHOWN else ""))

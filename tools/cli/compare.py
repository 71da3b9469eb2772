"""`graphkiln compare`: may a new bundle replace an old one?"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from graphkiln.runtime.parity.criteria import DEFAULT_BUDGET
from graphkiln.runtime.releases import comparison
from graphkiln.runtime.releases.checks import Check
from graphkiln.runtime.releases.comparison import Comparison
from graphkiln.runtime.schema import unknown
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_json, print_table, progress, say
from graphkiln.tools.gate import reports as report_files
from graphkiln.tools.gate.comparison_page import changed_items
from graphkiln.tools.unfamiliar_data import check_data_sample

_SHOWN = 10


def show_comparison(result: Comparison) -> None:
    heading, rows = changed_items(result, _SHOWN)
    if rows:
        say(f"{heading}:")
        print_table(rows)
        say()
    for check in result.checks:
        say(f"{check.status + ':':<12} {check.name}: {check.message}")
    doubt = ", but their errors were not compared" * (result.passed and not result.metrics)
    say(f"{result.status}: {result.new} may {'not ' * (not result.passed)}replace {result.old}{doubt}")


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="The bundle that is served now.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The bundle that is to replace it.")],
    data: flags.Data = None,
    max_flips: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Fail if more than this share of the items get a different decision, such as another class.",
        ),
    ] = None,
    max_worse: Annotated[
        float,
        Option(
            metavar="SHARE", help="Fail if one of the task's errors has grown by more than this share, beyond chance."
        ),
    ] = DEFAULT_BUDGET,
    max_move: Annotated[
        float | None,
        Option(metavar="SIZE", help="Fail if any output changes by more than this many standard deviations."),
    ] = None,
    max_slowdown: Annotated[
        float | None,
        Option(metavar="RATIO", help="Fail if the new bundle takes more than this many times as long as the old one."),
    ] = None,
    checkpoints: Annotated[
        list[Path] | None,
        Option(
            "--checkpoint",
            metavar="CKPT",
            help="The checkpoint that a bundle came from. It tells which items were trained on, so that they are not "
            "scored. Give the flag once for each bundle.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="split=all", help="Score the items that the models were trained on too."),
    ] = None,
    reports: Annotated[
        list[Path] | None,
        Option(
            "--report",
            metavar="FILE",
            help="Write a report to this .json, .xml (JUnit), .html or .md file. Repeat the flag for more.",
        ),
    ] = None,
    force: flags.Force = False,
    backend: flags.Backend = "auto",
    precision: Annotated[
        str | None,
        Option(help="The precision to compare in. The old bundle must hold it. By default each bundle uses its first."),
    ] = None,
    engine_dir: flags.EngineDir = None,
    threads: flags.Threads = None,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    id_column: flags.IdColumn = "",
    json: flags.Json = False,
) -> None:
    """Check that a new bundle may replace an old one.

    This compares the inputs that they accept, their decisions, their errors and their latency. Without --data it uses
    the test inputs stored in the old bundle, and compares no errors. It exits 1 if a check fails.
    """
    options = flags.read_options(label_map, ignore, smiles_column=smiles_column, id_column=id_column)
    for key in (chosen := flags.parse_settings(settings)).keys() - {"split"}:
        raise unknown("setting", key, ["split"])
    inputs = old, new, data, *(checkpoints or ())
    report_files.check_reports(reports := reports or [], Comparison, force=force, inputs=inputs)

    def failed(error: str) -> Comparison:
        return Comparison(str(old), str(new), "failed", (Check("comparison", "failed", error),))

    with report_files.reporting_errors(reports, failed), progress() as report:
        if data:
            check_data_sample(old, data, options)
        else:
            options.allow("the golden cases")
        result = comparison.compare(
            old,
            new,
            data,
            max_flips=max_flips,
            max_worse=max_worse,
            max_move=max_move,
            max_slowdown=max_slowdown,
            checkpoints=checkpoints or (),
            split=chosen.get("split", "auto"),
            backend=backend,
            precision=precision,
            threads=threads,
            engine_dir=engine_dir,
            options=options,
            report=report,
        )
    report_files.write_reports(result, reports)
    (print_json if json else show_comparison)(result)
    raise typer.Exit(0 if result.passed else 1)

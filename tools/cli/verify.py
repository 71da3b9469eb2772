"""`graphkiln verify`: check a bundle's answers against those of the original PyTorch network."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from graphkiln.export.references import check_against, describe_reference
from graphkiln.runtime.backends import ALL, NotRun
from graphkiln.runtime.parity.audit import GOLDEN_CASES, audit
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.verification import (
    Verification,
    backends_to_verify,
    golden_check,
    open_to_verify,
    verify_each,
)
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_json, progress, say
from graphkiln.tools.formatting import counted
from graphkiln.tools.gate import reports as report_files
from graphkiln.tools.unfamiliar_data import check_data_sample


def show_parity(report: ParityReport | NotRun) -> None:
    if isinstance(report, NotRun):
        return say(f"parity not run: {report.backend}, {report.precision}: {report.reason}")
    size = f"{report.cases} cases" + f", {counted(report.buckets, 'bucket')}" * bool(report.buckets)
    say(f"parity {report.status}: {report.backend}, {report.precision}, {size}")
    say(f"  tested: largest error {report.max_error:.2g} standard deviations; required: {report.criterion}")
    if report.weights or not report.failures:  # An export that fails on the data stops short of the weights.
        say(f"  exact: {report.weights or 'nothing, since the bundle is older than that check; export it again'}")
    for name, pair in report.task_errors.items():
        say(f"  {name}: {pair.bundle:.5g}; the original's: {pair.original:.5g}")
    for failure in report.failures:
        say(f"  {report_files.in_full(failure)}")


def show_verification(result: Verification) -> None:
    for each in sorted(result.results, key=lambda each: isinstance(each, ParityReport)):
        show_parity(each)
    for problem in result.problems:
        say(problem)
    ran = sum(isinstance(each, ParityReport) for each in result.results)
    say(f"{result.status}: {counted(ran, 'check')} ran, and {len(result.results) - ran} did not")


def verify(
    bundle: Annotated[
        Path, Argument(metavar="BUNDLE", help="A bundle folder from `export`, or a file from `onnx` or `pack`.")
    ],
    backend: flags.Backends = ALL,
    require: Annotated[
        list[str] | None,
        Option(metavar="BACKEND", help="Fail if this backend could not run. Repeat the flag for more."),
    ] = None,
    against: Annotated[
        Path | None,
        Option(
            metavar="OTHER",
            help="Take the right answers from this other bundle or checkpoint. To verify an ONNX file, give the bundle "
            "that it was made from.",
        ),
    ] = None,
    data: flags.Data = None,
    module: flags.Module = "",
    reports: Annotated[
        list[Path] | None,
        Option(
            "--report",
            metavar="FILE",
            help="Write a report to this .json, .xml (JUnit) or .html file. Repeat the flag for more.",
        ),
    ] = None,
    save_inputs: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Save each failed case's input in this folder, as a file that `predict` reads."),
    ] = None,
    emulate: Annotated[
        bool,
        Option(
            "--emulate", help="Run the GPU kernels in an interpreter, with no GPU. Use it with --backend native-cuda."
        ),
    ] = False,
    force: flags.Force = False,
    precision: flags.Precision = None,
    budget: Annotated[
        float | None,
        Option(
            help="The share by which fp16, bf16 or int8 may raise the task's error, such as 0.02. The default is the "
            "budget that `export` was given."
        ),
    ] = None,
    engine_dir: flags.EngineDir = None,
    threads: flags.Threads = None,
    label_map: flags.LabelMap = None,
    ignore: flags.Ignore = None,
    smiles_column: flags.SmilesColumn = "",
    json: flags.Json = False,
) -> None:
    """Check that a bundle answers as its PyTorch network does.

    By default this runs the golden cases: test inputs that `export` stored in the bundle, with the network's answers.
    With --data it runs your items instead, which needs PyTorch. It exits 1 if a check fails.
    """
    options = flags.read_options(label_map, ignore, smiles_column=smiles_column)
    report_files.check_reports(reports := reports or [], Verification, force=force, inputs=[bundle, against, data])

    def failed(error: str) -> Verification:
        return Verification(str(bundle), "failed", (), (error,), audit(None, None, (), {}))

    with report_files.reporting_errors(reports, failed), progress() as report:
        opened, single, against = open_to_verify(bundle, against, data=data, module=module or None)
        if data:
            check_data_sample(opened.path, data, options)
        else:
            options.allow("the golden cases")
        own = flags.own_module(module)
        check = (
            check_against(opened, against, data, options, budget, report, own) if data or against or module else None
        )
        backends = backends_to_verify(
            opened, backend, precision, threads, engine_dir, emulate=emulate, report=report, file=single
        )
        reference = describe_reference(against, data) if check else GOLDEN_CASES
        result = verify_each(
            opened, backends, check or golden_check(opened, budget), flags.split(require), reference, file=single
        )
    if save_inputs:
        result = report_files.save_inputs(result, opened.codec, save_inputs)
    report_files.write_reports(result, reports)
    (print_json if json else show_verification)(result)
    raise typer.Exit(1 if result.status == "failed" else 0)

"""Writes the result of `verify` or `compare` as JSON, JUnit XML, HTML or Markdown, and saves failed inputs.

For `verify`, the HTML page and the JSON's `audit` say what was checked:

- `date` is the time, in UTC.
- `bundle_sha256` is the hash of the bundle's manifest.json, which holds the hashes of the other files.
- `source_sha256` is the hash of the checkpoint's weights.
- `reference` says whose answers counted as right, and on which items.
- `versions` and `hardware` describe the packages, the machine and each backend's device.
- `exact` lists what was checked without inputs, and so holds for all inputs.
- `tested` lists what was tried on cases.
- `not_checked` lists the backends and precisions that did not run, and what parity cannot show.
"""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree import ElementTree

from graphkiln.runtime.backends import NotRun
from graphkiln.runtime.errors import GraphkilnError, InputError
from graphkiln.runtime.parity.check import ParityReport
from graphkiln.runtime.parity.failure import Failure
from graphkiln.runtime.parity.verification import Verification
from graphkiln.runtime.releases.comparison import Comparison
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.tools.formatting import shown, to_json
from graphkiln.tools.gate import comparison_page, page

Outcome: TypeAlias = tuple[str, str, str, str]  # A test case's name, the tag of its result, a message and a text.


def as_json(result: Verification | Comparison) -> str:
    return json.dumps(to_json(result), indent=2)


def _parity_junit(result: Verification) -> str:
    """A test case for each backend and precision, and a failed one for each that had to run and did not."""

    def outcome(each: ParityReport | NotRun) -> tuple[str, str, str]:
        if isinstance(each, NotRun):
            return "skipped", f"not run: {each.reason}", ""
        if each.status == "emulated":
            return "skipped", "only emulated: its kernels agree, and no GPU ran them", ""
        if each.passed:
            error = f"{each.max_error:.2g} standard deviations of its output"
            exact = f"exact: {each.weights}\n" if each.weights else ""
            return "system-out", "", f"{exact}tested: {each.cases} cases; the largest error is {error}"
        return "failure", str(each.failures[0]), "\n".join(map(in_full, each.failures))

    cases: list[Outcome] = [(f"{each.backend}-{each.precision}", *outcome(each)) for each in result.results]
    cases += [(f"requirement-{k + 1}", "failure", problem, problem) for k, problem in enumerate(result.problems)]
    return _junit(f"parity of {result.bundle}", result.bundle, cases)


def _comparison_junit(result: Comparison) -> str:
    tags = {"passed": "system-out", "failed": "failure"}
    cases = [
        (x.name, tags.get(x.status, "skipped"), x.message * (x.status != "passed"), x.message) for x in result.checks
    ]
    return _junit(f"{result.new} in place of {result.old}", result.new, cases)


def _junit(title: str, bundle: str, cases: Sequence[Outcome]) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=shown(title))
    for name, tag, message, text in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=shown(Path(bundle).name), name=shown(name))
        ElementTree.SubElement(case, tag, {"message": shown(message)} if message else {}).text = shown(text)
    counts = {"tests": ".//testcase", "failures": ".//failure", "skipped": ".//skipped", "errors": ".//error"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()


_FORMATS: dict[type, dict[str, Callable[[Any], str]]] = {
    Verification: {".json": as_json, ".xml": _parity_junit, ".html": page.as_html},
    Comparison: {
        ".json": as_json,
        ".xml": _comparison_junit,
        ".html": comparison_page.as_html,
        ".md": comparison_page.as_markdown,
    },
}


def check_reports(files: Sequence[Path], kind: type, *, force: bool, inputs: Sequence[Path | None]) -> None:
    for file in files:
        if file.suffix.lower() not in _FORMATS[kind]:
            raise InputError(f"{file}: a report must end in {', '.join(_FORMATS[kind])}")
        for given in filter(None, inputs):  # Even a bundle whose manifest is broken.
            if file.exists() and file.resolve().is_relative_to(given.resolve()):
                what = "part of the bundle" if given.is_dir() else "an input"
                raise InputError(f"{file} is {what}; choose another path")
        check_target(file, force=force, folder=False)


def write_reports(result: Verification | Comparison, files: Sequence[Path]) -> None:
    for file in files:
        with publish(file, force=True, folder=False) as draft:
            draft.write_text(_FORMATS[type(result)][file.suffix.lower()](result) + "\n", encoding="utf-8")


@contextmanager
def reporting_errors(files: Sequence[Path], failed: Callable[[str], Verification | Comparison]) -> Iterator[None]:
    """Write the reports even if the check cannot run. Otherwise an earlier, passing report would stay in place."""
    try:
        yield
    except Exception as error:
        write_reports(failed(str(error) if isinstance(error, GraphkilnError) else repr(error)), files)
        raise


def in_full(failure: Failure) -> str:
    return f"{failure}; its input is in {failure.input}" if failure.input else str(failure)


def save_inputs(result: Verification, codec: Codec, parent: Path) -> Verification:
    """Write each failed case's item as JSON Lines for `predict`, into a new folder that only the user can read."""
    if all(failure.item is None for failure in result.failures):
        return result
    parent.mkdir(parents=True, exist_ok=True)
    folder, files = Path(tempfile.mkdtemp(prefix="failed-inputs-", dir=parent)), dict[int, Path]()

    def saved(failure: Failure) -> Failure:
        if failure.item is None:
            return failure
        file = files.setdefault(id(failure.item), folder / f"case-{len(files) + 1}.jsonl")
        file.write_text(json.dumps({"id": failure.case} | codec.dump_item(failure.item)) + "\n")
        return dataclasses.replace(failure, input=str(file))

    results = [
        dataclasses.replace(each, failures=tuple(map(saved, each.failures))) if isinstance(each, ParityReport) else each
        for each in result.results
    ]
    return dataclasses.replace(result, results=tuple(results))

"""A verification as files: JSON, JUnit XML or one page of HTML; and the inputs that failed."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from graphkiln.runtime.backends import NotRun
from graphkiln.runtime.errors import GraphkilnError, InputError
from graphkiln.runtime.parity.audit import audit
from graphkiln.runtime.parity.check import Failure, ParityReport
from graphkiln.runtime.parity.verification import Verification
from graphkiln.runtime.store.atomic import check_target, publish
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.tools.formatting import shown, to_json
from graphkiln.tools.gate.page import as_html


def as_json(result: Verification) -> str:
    return json.dumps(to_json(result), indent=2)


def as_junit(result: Verification) -> str:
    """A test case for each backend and precision, and a failed one for each that had to run and did not."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=shown(f"parity of {result.bundle}"))

    def add(name: str, outcome: str, message: str, text: str) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=shown(Path(result.bundle).name), name=name)
        ElementTree.SubElement(case, outcome, {"message": shown(message)} if message else {}).text = shown(text)

    for each in result.results:
        name = f"{each.backend}-{each.precision}"
        if isinstance(each, NotRun):
            add(name, "skipped", f"not run: {each.reason}", "")
        elif each.status == "emulated":
            add(name, "skipped", "only emulated: its kernels agree, and no GPU ran them", "")
        elif each.passed:
            error = f"{each.max_error:.2g} standard deviations of its output"
            add(name, "system-out", "", f"{each.cases} cases; the largest error is {error}")
        else:
            add(name, "failure", str(each.failures[0]), "\n".join(map(in_full, each.failures)))
    for k, problem in enumerate(result.problems):
        add(f"requirement-{k + 1}", "failure", problem, problem)
    counts = {"tests": ".//testcase", "failures": ".//failure", "skipped": ".//skipped", "errors": ".//error"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()


_FORMATS: dict[str, Callable[[Verification], str]] = {".json": as_json, ".xml": as_junit, ".html": as_html}


def check_report(file: Path, *, force: bool, bundle: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise InputError(f"{file}: a report must end in {', '.join(_FORMATS)}")
    if file.exists() and file.resolve().is_relative_to(bundle.resolve()):  # Even of one whose manifest is broken.
        raise InputError(f"{file} is part of the bundle; choose another path")
    check_target(file, force=force, folder=False)


def write_report(result: Verification, file: Path) -> None:
    with publish(file, force=True, folder=False) as draft:
        draft.write_text(_FORMATS[file.suffix.lower()](result) + "\n", encoding="utf-8")


@contextmanager
def reporting_errors(bundle: Path, files: Sequence[Path]) -> Iterator[None]:
    """A check that cannot even run still writes its reports, or an earlier green one would stay in their place."""
    try:
        yield
    except GraphkilnError as error:
        for file in files:
            write_report(Verification(str(bundle), "failed", (), (str(error),), audit(None, None, (), {})), file)
        raise


def in_full(failure: Failure) -> str:
    return f"{failure}; its input is in {failure.input}" if failure.input else str(failure)


def save_inputs(result: Verification, codec: Codec, parent: Path) -> Verification:
    """Write each failed case's item as JSON Lines, which `predict` reads, into a new folder, for the user alone."""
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

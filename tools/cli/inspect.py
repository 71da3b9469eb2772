"""`graphkiln inspect`: what a checkpoint or a bundle holds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from graphkiln.runtime.schema import parse
from graphkiln.runtime.store.bundle import CHECKPOINT, open_bundle
from graphkiln.runtime.store.engines import built_engines, engine_root
from graphkiln.runtime.store.manifest import CheckpointManifest, format_of, read_manifest
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.tools import options as flags
from graphkiln.tools.console import print_fields, print_json, print_table, say
from graphkiln.tools.formatting import to_json


def describe(path: Path) -> dict[str, Any]:
    """What a checkpoint or a bundle holds, as JSON values. Reading it checks every file's hash."""
    kind, version = format_of(path)
    if kind != "bundle":
        manifest, files = read_manifest(path, "checkpoint", CheckpointManifest)
        size = sum((path / name).stat().st_size for name in files)
        return {"kind": kind, "format_version": version, "bytes": size} | to_json(manifest)
    bundle = open_bundle(path)
    root = engine_root(bundle, None)

    return describe(path / CHECKPOINT) | {
        "kind": kind,
        "format_version": version,
        "bytes": sum(file.stat().st_size for file in path.rglob("*") if file.is_file() and root not in file.parents),
        "declined": bundle.manifest.declined,
        "precisions": list(bundle.manifest.precisions),
        "verdicts": to_json(bundle.manifest.verdicts),
        "buckets": [{"name": bucket.name} | to_json(bucket) for bucket in bundle.manifest.buckets],
        "golden_cases": len(bundle.cases()),
        "engines": to_json(built_engines(root)),
    }


def inspect(
    path: flags.StoredPath,
    program: Annotated[
        bool, Option("--program", help="Print the bundle's network instead, with one operator on each line.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """Show what a checkpoint or a bundle holds.

    This also checks the hash of each of its files.
    """
    if program:
        return _print_program(path, json=json)
    found = describe(path)
    if json:
        return print_json(found)
    training = {key: value for key, value in found["training"].items() if key not in ("settings", "history")}
    print_fields((key, found[key]) for key in ("kind", "format_version", "bytes", "parameters"))
    if signature := found["task"].pop("signature", None):
        codec = parse(TensorCodec, signature)
        print_fields(
            [*(("takes", str(leaf)) for leaf in codec.inputs), *(("gives", str(leaf)) for leaf in codec.outputs)]
        )
        del found["task"]["work"]
    print_fields([*_flatten(found["task"]), *_flatten(training)])
    if found["kind"] == "bundle":
        print_fields((key, found[key]) for key in ("precisions", "golden_cases"))
        print_fields(("no program", found["declined"]) for _ in range(bool(found["declined"])))
        for each in found["verdicts"]:
            outcome = "passed" if each["passed"] else f"refused ({each['reason']})"
            print_fields([(each["precision"], f"{each['backend']} {outcome} on {each['cpu']}")])
        print_fields(("engines", {**entry["key"], "bundle": entry["key"]["bundle"][:12]}) for entry in found["engines"])
        say()
        print_table([{"input layout": b["form"], "batch": b["batch"]} | b["dims"] for b in found["buckets"]])


def _print_program(path: Path, *, json: bool) -> None:
    lines = list(open_bundle(path).program().lines())
    if json:
        return print_json([dict(zip(("operator", "type", "submodule"), line, strict=True)) for line in lines])
    first, second = (max(len(line[k]) for line in lines) for k in (0, 1))
    for text, kind, place in lines:
        print(f"{text:{first}}  {kind:{second}}  {place}".rstrip())


def _flatten(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries that are not empty. A dict that holds dicts is replaced by its entries."""
    for key, value in values.items():
        if isinstance(value, dict) and any(isinstance(entry, dict) for entry in value.values()):
            yield from _flatten(value)
        elif any(value.values()) if isinstance(value, dict) else value not in (None, []):
            yield key, value

"""Recipes: a task's name and its [model], [data] and [train] settings, from TOML."""

import dataclasses
import tomllib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import GraphkilnWarning, InputError, located
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.schema import parse, unknown
from graphkiln.train.settings import TrainSettings
from graphkiln.train.task import task_class

_SECTIONS = ("model", "data", "train")


@dataclass(frozen=True)
class Recipe:
    task: str
    model: Any
    data: Any
    train: TrainSettings


@dataclass(frozen=True)
class _RecipeFile:
    base: str = ""  # A built-in recipe whose values this one changes.
    task: str = ""
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    train: dict[str, Any] = dataclasses.field(default_factory=dict)


def built_in_recipes() -> dict[str, Path]:
    """Every TOML file in this package, so that a task keeps its recipes in its own folder."""
    return dict(sorted((file.stem, file) for file in Path(__file__).parent.rglob("*.toml")))


def load_recipe(name: str | Path, changes: Mapping[str, Any]) -> Recipe:
    """A built-in recipe or a TOML file. A key of `changes` is `section.name`, or a name alone."""
    layers = _read(name)
    found = layers[-1]
    with located(name):
        task = task_class(found.task)
    kinds: dict[str, Any] = dict(zip(_SECTIONS, (task.ModelSettings, task.DataSettings, TrainSettings), strict=True))
    changed: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    keys = [f"{section}.{field.name}" for section, kind in kinds.items() for field in dataclasses.fields(kind)]
    presets = getattr(task.ModelSettings, "preset", None)
    keys += ["model.preset"] if presets else []
    for key, value in changes.items():
        matches = [full for full in keys if key in (full, full.partition(".")[2])]
        if len(matches) != 1:
            raise unknown("setting", key, matches or keys)
        section, _, field = matches[0].partition(".")
        changed[section][field] = value
    values: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    with located(name):
        for layer in [*layers, _RecipeFile("", found.task, **changed)]:
            if presets and "preset" in layer.model:
                values["model"] = {}
            values = {section: values[section] | getattr(layer, section) for section in _SECTIONS}
        if presets and "preset" in values["model"]:
            values["model"] = dataclasses.asdict(presets(str(values["model"].pop("preset")))) | values["model"]
        recipe = Recipe(found.task, **{s: parse(kinds[s], values[s], s) for s in _SECTIONS})
    for section, own in changed.items():
        for field, reason in getattr(getattr(recipe, section), "unread", {}).items():
            if field in own:
                warnings.warn(f"{section}.{field} has no effect, since {reason}", GraphkilnWarning, stacklevel=2)
    return recipe


def _read(name: str | Path) -> list[_RecipeFile]:
    """The chain of recipes, from the first base to the named recipe itself."""
    file = built_in_recipes().get(str(name), Path(name))
    if not file.is_file():
        raise InputError(f"{unknown('recipe', str(name), built_in_recipes())}, or give a TOML file")
    text = "".join(line for _, line in File(file).lines("utf-8"))
    with located(file):
        try:
            tables = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid TOML: {error}") from None
        own = parse(_RecipeFile, tables)
        if not own.base and not own.task:
            raise InputError('a recipe needs `task = "NAME"`, or `base = "RECIPE"`, before its first table')
        if not own.base:
            return [own]
        if own.base not in built_in_recipes():
            raise unknown("base", own.base, built_in_recipes())
    bases = _read(own.base)
    return [*bases, dataclasses.replace(own, task=own.task or bases[-1].task)]

"""Write python.md from the docstrings of the public names: `.venv/bin/python docs/python_reference.py`."""

import importlib
import inspect
from pathlib import Path

PAGE = Path(__file__).with_name("python.md")
HEAD = """# Python reference

<!-- Made by python_reference.py. Edit the docstrings, and run it. -->

These names keep working in later releases. All others may change. Most arguments match a command's flag.
A `report` argument is a function for progress. It gets what is being done, the steps finished, and the steps in all."""
# The members that are for users. The classes have others, which graphkiln itself calls.
MEMBERS = {
    "Model": ("predict", "is_codeword", "warmup", "close", "backend", "precision", "classes", "targets"),
    "Dataset": ("labels", "values", "ids"),
    "Word": ("received",),
    "PPGN": ("forward",),
    "PPGNBlock": ("forward",),
    "FGNN": ("forward",),
    "FGNNLayer": ("forward",),
    "GraphEncoding": ("fit", "channels"),
    "FactorEncoding": ("fit", "widths", "kinds", "structures"),
}


def signature(name: str, function: object) -> str:
    """Without annotations and other objects' reprs, which would name private modules."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = parameter.default
        shown = repr(default) if isinstance(default, str | int | float | tuple | None) else "..."
        words.append(parameter.name if default is parameter.empty else f"{parameter.name}={shown}")
    return f"`{name}({', '.join(word for word in words if word != 'self')})`"


def describe(name: str, thing: object) -> list[str]:
    text = inspect.getdoc(thing)
    if not text or text.startswith(f"{name}("):  # A dataclass without a docstring gets its signature as one.
        raise ValueError(f"{name} is public, so it needs a docstring")
    if isinstance(thing, type) and issubclass(thing, Exception):
        return [f"A kind of `{thing.__base__.__name__}`. {text}"]
    if isinstance(thing, property):
        return [f"`{name}`", text]
    return [text] if name in ("Model", "Dataset") else [signature(name, thing), text]  # Only functions make these.


def page() -> str:
    parts = [HEAD]
    for package in ("runtime", "train", "export"):
        module = importlib.import_module(f"graphkiln.{package}")
        parts += [f"## `{module.__name__}`", inspect.getdoc(module)]
        things = {name: getattr(module, name) for name in sorted(module.__all__)}
        # Functions, then classes, then exceptions.
        for name in sorted(things, key=lambda name: (name[0].isupper(), hasattr(things[name], "with_traceback"))):
            parts += [f"### `{name}`", *describe(name, things[name])]
            for member in MEMBERS.get(name, ()):
                head, text = describe(f"{name}.{member}", getattr(things[name], member))
                parts.append(f"**{head}**: {text}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

"""Says which submodule of a user's module an operator came from, when a tool cannot take that operator."""

import ast
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir
from torch import fx, nn

from graphkiln.export.engines.tensorrt_builder import parser_errors
from graphkiln.runtime.errors import BackendUnavailable, GraphkilnError, GraphkilnWarning, WorkFailed
from graphkiln.runtime.program.types import explain_place

_WRAPPERS = re.compile(r"network(\.module)?(\.|$)")  # StaticNetwork's, and OwnModule's.
_REMEDY = "write that step with operators of fixed shape: torch.where in place of `if`, `.item()` or a boolean index"


def name_nodes(model: ir.Model) -> None:
    """Name each node `submodule/operator`. Tools such as trtexec quote it in errors, which then point to the code."""
    for node in model.graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        if scopes and _WRAPPERS.match(scopes[-1]):
            node.name = f"{_own(scopes[-1]) or 'forward'}/{node.name}"


def origin(node_name: str) -> str:
    path = node_name.rpartition("/")[0]
    return explain_place("" if path == "forward" else path)


@contextmanager
def explained(module: nn.Module) -> Iterator[None]:
    """A failure of PyTorch's tracer or converter becomes a WorkFailed that names the innermost submodule at work."""
    try:
        yield
    except GraphkilnError:
        raise
    except Exception as error:
        paths, path, what = {id(each): name for name, each in module.named_modules()}, "", "the code"
        link: BaseException | None = error
        while link:
            for frame, line in traceback.walk_tb(link.__traceback__):
                if id(own := frame.f_locals.get("self")) in paths and "torch/nn" not in frame.f_code.co_filename:
                    path, what = paths[id(own)], f"line {line} of {Path(frame.f_code.co_filename).name}"
                elif isinstance(node := frame.f_locals.get("node"), fx.Node) and node.meta.get("nn_module_stack"):
                    path, what = _own([*node.meta["nn_module_stack"].values()][-1][0]), f"the operator {node.target}"
            cause, link = str(link).strip().partition("\n")[0], link.__cause__
        raise WorkFailed(f"ONNX cannot take {what}, in {explain_place(path)} ({cause[:300]}); {_REMEDY}") from error


@contextmanager
def explained_in_onnx_runtime() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        found = re.search(r"[\w.]+/node_\w+", str(error))
        raise WorkFailed(
            f"ONNX Runtime cannot run an operator in {origin(found[0] if found else '')}: {error}"
        ) from None


def warn_of_what_tensorrt_lacks(file: Path) -> None:
    """Only a warning, since the bundle may never meet a GPU. `build` fails on the same operators."""
    for backend in ("tensorrt-rtx", "tensorrt"):
        with suppress(BackendUnavailable):
            for operator, node, cause in dict.fromkeys(parser_errors(backend, file)):
                note = (
                    f"{backend} cannot take the operator {operator}, in {origin(node)} ({cause}), so it will not build"
                )
                warnings.warn(note, GraphkilnWarning, stacklevel=2)
            return


def _own(path: str) -> str:
    return _WRAPPERS.sub("", path, count=1)

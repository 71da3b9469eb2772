"""What a caller of the old bundle relies on, and the new one lacks. No item is needed to see it.

Engines are not compared, since each machine builds its own.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from graphkiln.runtime.backends import BACKENDS, checker
from graphkiln.runtime.errors import BackendUnavailable, first_few
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.tasks.codec import Codec
from graphkiln.runtime.tasks.decoding.codec import DecoderCodec
from graphkiln.runtime.tasks.factors.codec import FactorCodec
from graphkiln.runtime.tasks.graphs.codec import GraphCodec, molecule_style
from graphkiln.runtime.tasks.modules.codec import TensorCodec
from graphkiln.runtime.tasks.motion.codec import MotionCodec

_listed = partial(first_few, most=12)


def lost_inputs(old: Bundle, new: Bundle) -> Iterator[str]:
    for axis, most in old.largest.items():
        name, least = old.codec.size_name(axis), old.manifest.smallest.get(axis, 0)
        if axis != "rows0" and new.largest.get(axis, most) < most:  # A graph's rows follow from its nodes.
            yield f"it takes at most {new.largest[axis]} {name}, and the old one {most}"
        if new.manifest.smallest.get(axis, 0) > max(1, least):
            yield f"it needs at least {new.manifest.smallest[axis]} {name}, and the old one {max(1, least)}"
    theirs = _vocabularies(new.codec)
    for kind, names in _vocabularies(old.codec).items():
        if lost := [name for name in names if name not in theirs[kind]]:
            yield f"it no longer knows the {kind}{'s' * (len(lost) > 1)} {_listed(lost)}"
    if molecule_style(old.codec) and not molecule_style(new.codec):
        yield "it no longer takes molecules"
    if isinstance(old.codec, TensorCodec) and isinstance(new.codec, TensorCodec):
        before, after = (
            [f"{x.name} ({x.dtype}, {list(x.axes)})" for x in each.inputs] for each in (old.codec, new.codec)
        )
        yield from [f"it takes {_listed(after)}, and the old one {_listed(before)}"] * (before != after)
    theirs = _fixed(new.codec)
    yield from (f"it has {name}" for name, value in _fixed(old.codec).items() if theirs[name] != value)


def lost_backends(old: Bundle, new: Bundle) -> Iterator[str]:
    for precision in old.manifest.precisions:
        if precision not in new.manifest.precisions:
            yield f"it no longer holds {precision}"
            continue
        before, reasons = _refusals(old, precision), _refusals(new, precision)
        for name in (name for name in reasons if name not in before):
            yield f"{name} no longer runs it in {precision}: {reasons[name]}"


def changed_outputs(old: Codec, new: Codec) -> Iterator[str]:
    """More outputs after the old ones break no caller."""
    before, after = _outputs(old), _outputs(new)
    if after[: len(before)] != before:
        how = "are in another order" if sorted(before) == sorted(after) else "have changed"
        yield f"its outputs {how}: {_listed(after)}, where the old one has {_listed(before)}"
    if not isinstance(old, TensorCodec) and old.output.axes[:-1] != new.output.axes[:-1]:
        yield f"an answer has the shape {new.output.axes}, and the old one's {old.output.axes}"


def are_of_a_kind(old: Codec, new: Codec) -> bool:
    return old.name == new.name or (isinstance(old, DecoderCodec) and isinstance(new, DecoderCodec))


def _vocabularies(codec: Codec) -> dict[str, Sequence[Any]]:
    if isinstance(codec, GraphCodec):
        encoding = codec.encoding
        return {f"{kind} label": [*map(str, getattr(encoding, f"{kind}_labels"))] for kind in ("node", "edge")}
    return {"factor type": [kind.name for kind in codec.types]} if isinstance(codec, FactorCodec) else {}


def _fixed(codec: Codec) -> dict[str, Any]:
    """The settings that give an input its meaning. Each key is the phrase that reports a change in it."""
    match codec:
        case DecoderCodec():
            return {"another code": (codec.code.bits, {frozenset(check) for check in codec.code.checks})}
        case MotionCodec():
            return {"another skeleton": codec.skeleton.parents, "another frame rate": codec.frame_seconds}
    return {}


def _outputs(codec: Any) -> list[str]:
    if isinstance(codec, TensorCodec):
        return [f"{leaf.name} of the shape {list(leaf.axes)}" for leaf in codec.outputs]
    units = {target.name: f" in {target.unit}" for target in getattr(codec, "targets", ()) if target.unit}
    names = [f"class {name}" for name in getattr(codec, "classes", ())]
    return names or [name + units.get(name, "") for name in getattr(codec, "result_names", ())]


def _refusals(bundle: Bundle, precision: str) -> dict[str, str]:
    """The backends that cannot run the bundle on any machine, each with the reason."""
    found, no_program = {}, ""
    try:
        bundle.program()
    except BackendUnavailable as error:
        no_program = str(error)
    for name in BACKENDS:
        try:
            bundle.require_not_refused(checker(name, precision), precision)
        except BackendUnavailable as error:
            found[name] = str(error)
        if name.startswith("native") and no_program:
            found[name] = no_program
        if name.startswith("inductor") and bundle.checkpoint_manifest().module:
            found[name] = "the bundle holds none of the module's code"
    return found

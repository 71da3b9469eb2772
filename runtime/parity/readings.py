"""Notices an RDKit that makes other graphs of molecules than the one that trained the model.

The golden cases cannot show that, since they are graphs already.
"""

from importlib.util import find_spec

from graphkiln.runtime.chemistry.probes import Readings, readings
from graphkiln.runtime.chemistry.toolkit import rdkit
from graphkiln.runtime.errors import CheckFailed
from graphkiln.runtime.store.bundle import Bundle
from graphkiln.runtime.tasks.graphs.codec import molecule_style


def stored_readings(bundle: Bundle) -> Readings | None:
    """The checkpoint's readings of the test molecules. None if it has none, or if RDKit is not installed."""
    return bundle.checkpoint_manifest().readings if molecule_style(bundle.codec) and find_spec("rdkit") else None


def other_readings(bundle: Bundle) -> str | None:
    """A message, if this RDKit reads a test molecule differently."""
    style, then = molecule_style(bundle.codec), stored_readings(bundle)
    if not style or not then:
        return None
    now = readings(style, then.digests)
    if not (moved := [smiles for smiles, digest in then.digests.items() if now.digests[smiles] != digest]):
        return None
    return (
        f"RDKit {now.rdkit} reads {len(moved)} of {len(then.digests)} test molecules, such as {moved[0]}, differently "
        f"from the RDKit {then.rdkit} that the model was made with; install that version, or train the model again"
    )


def require_same_readings(bundle: Bundle) -> None:
    """Raise if this RDKit reads a test molecule differently. With the checkpoint's version, nothing is read."""
    then = stored_readings(bundle)
    if then and then.rdkit != rdkit("rdBase").rdkitVersion and (problem := other_readings(bundle)):
        raise CheckFailed(f"{bundle.path}: {problem}")

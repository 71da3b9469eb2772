"""RDKit's descriptors as extra training targets. They cost no experiment, and teach what a small table cannot.

The outputs that learn them are dropped after training.
"""

from collections.abc import Sequence

import numpy as np

from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.chemistry.toolkit import quietly, rdkit

# A descriptor is left out if it is far from a sum over a molecule's parts, is slow, or repeats another.
_LEFT_OUT = (
    *("AvgIpc", "BalabanJ", "BCUT", "BertzCT", "Chi", "FpDensity", "Ipc", "Kappa", "Phi", "qed", "SPS"),
    *("EState_VSA", "VSA_EState", "MaxEState", "MinEState", "MaxAbsEState", "MinAbsEState"),
    *("ExactMolWt", "HeavyAtomMolWt"),
)
_LEAST_VARYING = 0.01  # The share of the molecules in which a descriptor must differ from its usual value.


def standardised_descriptors(molecules: Sequence[object], style: MoleculeStyle) -> np.ndarray:
    """(molecules, descriptors), with NaN where RDKit has no value."""
    functions = [function for name, function in rdkit("Chem.Descriptors").descList if not name.startswith(_LEFT_OUT)]
    with quietly():
        kept = (rdkit("Chem").RemoveHs(style.kept(molecule)) for molecule in molecules)
        values = np.ma.masked_invalid([[function(molecule) for function in functions] for molecule in kept])
    values = values[:, (values != np.ma.median(values, axis=0)).filled(False).mean(axis=0) > _LEAST_VARYING]
    return np.ma.filled((values - values.mean(axis=0)) / values.std(axis=0), np.nan).astype(np.float32)

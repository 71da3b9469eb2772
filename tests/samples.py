"""Small files of each kind, as a user would bring them."""

import numpy as np
from rdkit import Chem
from rdkit.Chem import AllChem


def write_bvh(file, frames=500, frame_time=1 / 120, phase=0):
    """Two legs that swing."""
    leg = "JOINT {0}Hip\n{{\nOFFSET {1} 0 0\nCHANNELS 3 Zrotation Xrotation Yrotation\n"
    leg += "JOINT {0}Knee joint\n{{\nOFFSET 0 -4 0\n"
    leg += "CHANNELS 3 Yrotation Xrotation Zrotation\nEnd Site\n{{\nOFFSET 0 -4 1\n}}\n}}\n}}\n"
    head = "HIERARCHY\nROOT Root\n{\nOFFSET 0 0 0\n"
    head += "CHANNELS 6 Xposition Yposition Zposition Zrotation Yrotation Xrotation\n"
    t = np.arange(frames)[:, None]
    rows = np.hstack([t * [0.1, 0.05, 0.2], 0 * t + [0, 20, 0], 30 * np.sin(t / 12 + phase + np.arange(12))])
    motion = f"}}\nMOTION\nFrames: {frames}\nFrame Time: {frame_time}\n" + "\n".join(
        " ".join(map(str, r)) for r in rows
    )
    file.parent.mkdir(exist_ok=True)
    file.write_text(head + leg.format("Left", 1) + leg.format("Right", -1) + motion)
    return file


def random_line(rng):
    """A variable is "hot" if it is the first of an ordered pair. Only the structure can tell."""
    n = int(rng.integers(4, 12))

    def scopes(low, high):
        return [rng.permutation(n)[: rng.integers(low, high + 1)].tolist() for _ in range(rng.integers(0, 5))]

    pairs, groups, weighted = scopes(2, 2), scopes(1, 4), scopes(2, 3)
    factors = {
        "pair": {"scopes": pairs},
        "group": {"scopes": groups, "features": rng.random((len(groups), 2)).tolist()},
        "weighted": {"scopes": weighted, "edge_features": [rng.random(len(scope)).tolist() for scope in weighted]},
    }
    target = ["hot" if i in [pair[0] for pair in pairs] else "cold" for i in range(n - 1)]
    return {
        "num_variables": n,
        "factors": factors,
        "variable_features": rng.random(n).tolist(),
        "target": [*target, None],
    }


def write_sdf(file, smiles, *, embed):
    with Chem.SDWriter(str(file)) as writer:
        for k, text in enumerate(smiles):
            molecule = Chem.AddHs(Chem.MolFromSmiles(text))
            AllChem.EmbedMolecule(molecule, randomSeed=0) if embed else AllChem.Compute2DCoords(molecule)
            molecule.SetProp("_Name", f"{k:03}")
            writer.write(molecule)
    return file

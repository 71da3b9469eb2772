"""Invented test molecules. A checkpoint records their graphs, to notice an RDKit that reads them differently."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.chemistry.toolkit import rdkit
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.items.graph import Graph

# Features are rounded to a grid whose borders no number of six decimals lies on.
_STEP, _SHIFT = 1e-3, 0.3705

_GROUPS = (
    # Elements, charges, hydrogens, degrees, hybridisations and bonds.
    "FC(Br)C#CC(I)=C=CSN [SiH3]OB(F)C[Se]C#N FS(F)(F)(F)(F)C#CP(Br)(F)(F)F C[As](F)C[Te]C[GeH2]Cl",
    "BrC[N+](C)(CF)CC(=O)[O-] O=[N+]([O-])C(I)=CP(=O)(O)OF FC(I)CN(=O)=O [C-]#[N+]CC(F)SBr [O]N(CF)CC[CH]I",
    "FCC(=S)N(I)C(=N)NOS(=O)(=O)NBr IC(=O)OC(F)=NN=NC=O FC[S+](CI)CC=[NH2+] *C(F)SCI [H][H].FCSI",
    "[2H]C([3H])(F)S[13CH2]I [H]/N=C(/CF)SI FC[Sn](C)(CI)OBr FC[Hg]SCI IC[Re](F)$[Re](Cl)Br",
    "FC1C[NH2]->[Pt](Br)(I)<-[NH2]C1 FCP(C)(CI)->[Au]Br",
    # Two drawings of one group.
    "FC[S+]([O-])CCI FC[S+2]([O-])([O-])CCI IC[P+]([O-])(CF)CBr FC(I)C[N-][N+]#N FC(I)CN=[N+]=[N-]",
    # Rings: each size, spiro, fused, bridged and cages.
    "FC1OC1C1SC(I)N1 BrC1CC2(OS1)CCC(F)NC2 IC1CCOC(F)SC1 FC1CCSCC(I)OC1 FC1CC2OC(I)C1S2 FC1SC2OCC1C(I)N2",
    "FC12C3C4(I)C1N5C2P3C45 FC12OC3SC(N1)CC(I)(C2)C3 FC12OC1(I)S2 FC12CC(I)(O1)S2 IC1CCC2(F)OC(C2)SC1",
    # Rings of which RDKit's versions choose different ones.
    "FC1C2CCC(OC3CCC(SC4CCC(N1)OC4)NC3)SC2 FC1Oc2ccc(cc2)Sc2ccc(cn2)Nc2ccc1cc2I",
    "FC12CCC3c4c5cccc4C4(CCC1(C4)C3CO5)S2 FC1CCSCC2Oc3c(I)cc4cc(N1)ccc4c3C2=O",
    # Aromaticity.
    "Fc1oc(I)nc1-c1snnc1Br Ic1[nH]c2c(F)pccc2c1 Fc1cc(I)[se]c1Br Fc1cc(I)[te]c1 O=c1c(F)c(I)[nH]c(=S)n1Br",
    "Fc1cc2cc(I)ccc(Br)c2c1 O=c1c(F)cc(I)ccc1Br Fc1c[o+]c(I)cc1Br Fc1cc(I)c[n+]([O-])c1SBr [O-]c1on[n+](CI)c1F",
    "FC1=CC(I)=CC=CC(Br)=C1 Fc1cc2c(I)c3sccc3c2cn1 FB1C=CC(I)=CN1Br Fc1c(I)[c+]1Br Fc1cc2ccc3cc(I)c(c1)n23",
    "Fc1cc2cc3ccc(cc4ccc(o4)c(I)c4ccc(cc1s2)n4)n3",
    # Stereochemistry.
    "F[C@H](I)C[C@@H](Br)SN F/C(I)=C/C=C\\SBr FCO/N=C(/I)CBr FC[S@](=O)CCI FC[P@](CI)CBr F[C@]([2H])([H])SI",
    "FS[C@H]1CC[C@@H](SI)CC1 FS[C@H]1C[C@H](SI)C1 FS[C@H](I)[C@H](Br)[C@H](I)SF FS[C@H](SF)CI",
    "F[C@H]1CC[C@]2(O[C@@H]1I)CCS2 F[C@@H]1C[C@H]2O[C@@H]1[C@H](I)S2 FC1/C=C/CCSC(I)C1 FC1/C=C\\CSC1I",
    "FC[N@]1C[C@H]1SI FC[N@+](C)(CI)CCBr FC[N@H+](CI)CCBr FC(I)=[C@]=C(Br)SN F[Pt@SP1](I)(Br)SCF",
    # Salts, solvates and mixtures.
    "FC(I)SCC(=O)[O-].[Na+] FC(I)SCC(=O)O[K] FC(I)SC[NH3+].[Cl-].O FC(I)SCN.FC(I)SCN.OS(=O)(=O)O",
    "FSCN.Cc1ccc(cc1)S(=O)(=O)O FC(I)SCC(=O)O.NC(CO)(CO)CO FC(I)SCBr.CCO FSCI.OC(=O)C(=O)O FSCI.BrOCCF",
    "FSCC(=O)[O-].FSCC(=O)[O-].[Hg+2] FSC[N+](C)(C)CI.F[B-](F)(F)F FS[CH-]I.[Li+] FSN(I)[O-].[K+]",
    "FSCC([O-])=O.FSCC([O-])=O.[Ca+2].O.O [O-]C(=O)C(F)[N+](C)(CI)CS(=O)(=O)[O-].[Na+]",
    # What cannot be read.
    "FC(I)(Br)(Cl)SN Fc1cc(I)cc1Br FN(I)(Br)CSF",
)
PROBES: tuple[str, ...] = (
    *(smiles for line in _GROUPS for smiles in line.split()),
    "F[C@H](I)C[C@@H](Br)SN |&1:1,a:4|",
    "F[C@H](I)C[C@@H](Br)SN |o1:1,4|",
)


@dataclass(frozen=True)
class Readings:
    rdkit: str  # RDKit's version.
    digests: dict[str, str]  # For each SMILES, the hash of its graph without positions, or "refused".


def readings(style: MoleculeStyle, smiles: Iterable[str] = PROBES) -> Readings:
    flat, found = replace(style, coordinates=False), {}
    for each in smiles:
        try:
            found[each] = _digest(flat.from_smiles(each))
        except InputError:
            found[each] = "refused"
    return Readings(rdkit("rdBase").rdkitVersion, found)


def _digest(graph: Graph) -> str:
    parts = [graph.edges, graph.node_labels, graph.edge_labels]
    parts += [np.floor(x / _STEP + _SHIFT).astype(int) for x in _features(graph)]
    return hashlib.sha256(json.dumps([part.tolist() for part in parts if part is not None]).encode()).hexdigest()[:12]


def _features(graph: Graph) -> list[np.ndarray]:
    return [x.astype(np.float64) for x in (graph.node_features, graph.edge_features) if x is not None]

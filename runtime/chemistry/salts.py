"""A salt's or a solvate's parent. Only the fragments that are listed here are ever dropped."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from graphkiln.runtime.chemistry.toolkit import atoms_of, pattern, rdkit, without_hydrogens

# Each stands for all its charges and stereoisomers. Tables often write an ion without its charge, as in [Na].
_LISTED = {
    "mineral": (
        "[H+] [Li+] [Li] [Na+] [Na] [NaH] [K+] [K] [KH] [Mg+2] [Mg] [Ca+2] [Ca] [CaH2] N",
        "Cl [Cl] Br [Br] I [I] OS(=O)(=O)O OP(=O)(O)O O[N+](=O)[O-] OC(=O)O OCl(=O)(=O)=O",
        "F[B-](F)(F)F F[P-](F)(F)(F)(F)F",
    ),
    "acid": (
        "OC=O CC(=O)O OC(=O)C(F)(F)F CC(O)C(=O)O OC(=O)c1ccccc1",  # Formic, acetic, trifluoroacetic, lactic, benzoic.
        "OC(=O)C(=O)O OC(=O)CC(=O)O OC(=O)CCC(=O)O OC(=O)CCCCC(=O)O",  # Oxalic, malonic, succinic, adipic.
        "OC(=O)C=CC(=O)O OC(=O)CC(O)C(=O)O OC(=O)C(O)C(O)C(=O)O",  # Maleic and fumaric, malic, tartaric.
        "OC(=O)CC(O)(CC(=O)O)C(=O)O OCC(O)C(O)C(O)C(O)C(=O)O",  # Citric, gluconic.
        "OC(=O)c1cc2ccccc2c(Cc2c(O)c(C(=O)O)cc3ccccc23)c1O OC(=O)c1ccc2ccccc2c1O",  # Pamoic, xinafoic.
        "CS(=O)(=O)O CCS(=O)(=O)O OCCS(=O)(=O)O OS(=O)(=O)CCS(=O)(=O)O",  # Mesylate, esylate, isethionate, edisylate.
        "OS(=O)(=O)c1ccccc1 Cc1ccc(cc1)S(=O)(=O)O OS(=O)(=O)c1ccc2ccccc2c1",  # Besylate, tosylate, napsylate.
        "CC1(C)C2CCC1(CS(=O)(=O)O)C(=O)C2 OS(=O)(=O)C(F)(F)F",  # Camsylate, triflate.
        "COS(=O)(=O)O CCOS(=O)(=O)O",  # Methyl and ethyl sulfate.
    ),
    "base": (
        "CCNCC CCN(CC)CC CC(C)(C)N NCCN C1CNCCN1",  # Di- and triethylamine, erbumine, ethylenediamine, piperazine.
        "NCCO OCCNCCO OCCN(CCO)CCO C[N+](C)(C)CCO",  # Mono-, di- and triethanolamine, choline.
        "NC(CO)(CO)CO CNCC(O)C(O)C(O)C(O)CO c1ccccc1CNCCNCc1ccccc1",  # Tromethamine, meglumine, benzathine.
        "NCCCCC(N)C(=O)O NC(=N)NCCCC(N)C(=O)O NC(N)=NCCCC(N)C(=O)O",  # Lysine, and arginine's two tautomers.
    ),
    "solvent": (
        "O CO CCO CC(C)O CC(C)=O CC#N CCOCC CCOC(C)=O C1CCOC1 C1COCCO1",
        "CS(C)=O CN(C)C=O ClCCl ClC(Cl)Cl Cc1ccccc1",
    ),
}
# What the parent needs in order to form a salt with an organic acid or base. Without it, the two are a mixture.
_PARTNERS = {
    "acid": "[$([+;!$(*[-])]),$([#7+0;!$(*[C,S,P]=O);!$(*#*)])]",
    "base": "[$([-;!$(*[+])]),$([O,S;H1][C,S,P]=[O,S]),$([OH]c),$([N;!H0]S(=O)=O),nH]",
}
# What no proton can stand in for: a metal, a carbanion, or a porphyrin's hold on its metal.
_COMPLEXES = (
    "[!#0;!#1;!#5;!#6;!#7;!#8;!#9;!#14;!#15;!#16;!#17;!#33;!#34;!#35;!#52;!#53]",
    "[#6-;!$(*~[+]);!$(*[#6,#16]=O)]",
    "[#7-;R].[#7-;R]",
)


@dataclass(frozen=True)
class _Fragment:
    molecule: Any
    neutral: Any
    compound: str  # A SMILES that is the same for all charged forms of the fragment.
    kind: str  # A key of _LISTED, or empty.


def parent(molecule: Any) -> tuple[Any, list[Any]] | None:
    """Split a salt or a solvate into its parent compound and the other fragments. None if it has no single parent.

    The parent is made neutral, wherever adding or removing a proton can do that.
    """
    chem = rdkit("Chem")
    if len(chem.GetMolFrags(molecule)) == 1:
        return _neutral(molecule), []
    fragments = [_described(each) for each in sorted(chem.GetMolFrags(molecule, asMols=True), key=_rank, reverse=True)]
    # Where all are listed, as in sodium acetate, the least likely to be a mere companion is the parent.
    tiers = ([each for each in fragments if each.kind in kinds] for kinds in ([""], ["acid", "base"], ["solvent"]))
    main = next(filter(None, tiers), [])
    if len({each.compound for each in main}) != 1 or any(_has(main[0].molecule, part) for part in _COMPLEXES):
        return None
    if not all(_accompanies(each, main[0].molecule) for each in fragments if each.compound != main[0].compound):
        return None
    return main[0].neutral, [each.molecule for each in fragments if each is not main[0]]


def _accompanies(fragment: _Fragment, compound: Any) -> bool:
    if not _has(compound, "[#6]"):  # An inorganic salt is as much the one ion as the other.
        return False
    if fragment.kind == "solvent":
        return bool(fragment.molecule.GetNumHeavyAtoms() < compound.GetNumHeavyAtoms())
    return fragment.kind == "mineral" or _has(compound, _PARTNERS[fragment.kind])


def _has(molecule: Any, smarts: str) -> bool:
    return bool(molecule.HasSubstructMatch(pattern(smarts)))


def _rank(fragment: Any) -> tuple[bool, int, str]:
    return _has(fragment, "[#6]"), fragment.GetNumHeavyAtoms(), rdkit("Chem").MolToSmiles(fragment)


def _described(fragment: Any) -> _Fragment:
    plain, smiles = _neutral(without_hydrogens(fragment)), rdkit("Chem").MolToSmiles
    for atom in atoms_of(plain):
        atom.SetAtomMapNum(0)
    return _Fragment(fragment, _neutral(fragment), smiles(plain), _kinds().get(smiles(plain, isomericSmiles=False), ""))


@cache
def _kinds() -> dict[str, str]:
    """The kind of each listed fragment, keyed by the SMILES that this version of RDKit writes for it."""
    chem = rdkit("Chem")
    listed = ((kind, smiles) for kind, lines in _LISTED.items() for smiles in " ".join(lines).split())
    return {chem.MolToSmiles(_neutral(chem.MolFromSmiles(smiles))): kind for kind, smiles in listed}


def _neutral(molecule: Any) -> Any:
    if not _has(molecule, "[!+0]"):
        return molecule
    chem, neutral = rdkit("Chem"), rdkit("Chem.MolStandardize.rdMolStandardize").Uncharger().uncharge(molecule)
    for old, new in zip(atoms_of(molecule), atoms_of(neutral), strict=True):
        if new.GetFormalCharge() < old.GetFormalCharge():  # An amine inverts once it has lost its proton.
            new.SetChiralTag(chem.ChiralType.CHI_UNSPECIFIED)
    return molecule if chem.SanitizeMol(neutral, catchErrors=True) else neutral  # Uncharging can break a metal complex.

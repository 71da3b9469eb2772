"""Seeded damage to a clean file of each format that graphkiln parses itself, and the limits under a cap on memory."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import random
import re
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
from rdkit import Chem

from graphkiln.runtime import InputError
from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.items.factor_graph import dump_factors
from graphkiln.runtime.items.graph import parts_of
from graphkiln.runtime.items.graphical_model import GraphicalModel
from graphkiln.runtime.readers.alist import read_alist
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.motion import read_bvh, read_exponential_map
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.matrices import read_rows
from graphkiln.runtime.readers.text.records import ReadOptions
from graphkiln.runtime.readers.uai import read_evidence, read_uai
from graphkiln.runtime.tasks.factors.codec import read_factor_graphs
from support import HAMMING, LONG

pytestmark = pytest.mark.filterwarnings("error", "ignore::graphkiln.runtime.GraphkilnWarning")
# With this, each format is fuzzed for so many seconds of CPU time, and not for a fixed number of rounds.
SECONDS = float(os.environ.get("GRAPHKILN_FUZZ_SECONDS", 0))


def graphs(path):
    records = read_graphs(path, ReadOptions(), MoleculeStyle("basic", False, False, False))
    return [
        (r.target, r.item.num_nodes, r.item.edges.tolist(), [x.tolist() for x in parts_of(r.item).values()])
        for r in records
    ]


def factor_graphs(path):
    items = [record.item for record in read_factor_graphs(path, ReadOptions())]
    return [(x.variable_features.tolist(), {k: dump_factors(f) for k, f in x.factors.items()}) for x in items]


def uai(path):
    model = read_uai(path)
    return model.cardinalities, model.scopes, [table.tolist() for table in model.tables]


def bvh(path):
    found = read_bvh(File(path))
    return found.skeleton, found.clip.rotations.tolist(), found.frame_seconds


def words(path):
    return [row.tolist() for _, row in read_rows(path)]


BVH = """HIERARCHY
ROOT a
{
OFFSET 0 0 0
CHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation
JOINT b
{
OFFSET 0 2 0
CHANNELS 4 Yposition Zrotation Xrotation Yrotation
End Site
{
OFFSET 0 1 0
}
}
}
MOTION
Frames: 2
Frame Time: 0.04
1 2 3 4 5 6 2 7 8 9
2 3 4 5 6 7 2 8 9 10.5
"""
MOLFILE = Chem.MolToMolBlock(Chem.MolFromSmiles("C=O"))
# The files beside the one that is read. Any of them may be the one that is damaged.
COMPANIONS = {
    "t_A.txt": {
        "t_graph_indicator.txt": "1\n1\n2\n2\n",
        "t_graph_labels.txt": "1\n2\n",
        "t_node_labels.txt": "3, 1\n4, 1\n5, 2\n6, 2\n",
        "t_edge_attributes.txt": "0.5\n0.5\n2\n2\n",
    },
    "edge.csv": {
        "num-node-list.csv": "3\n2\n",
        "num-edge-list.csv": "2\n1\n",
        "node-feat.csv": "1,0\n2,0\n3,1\n4,1\n5,0\n",
        "graph-label.csv": "1\n0\n",
    },
}
FORMATS = {
    "a.txt": (graphs, "2\n3 1\n4 1 1\n5 2 0 2\n4 1 1\n2 0\n6 1 1\n7 1 0\n"),
    "t_A.txt": (graphs, "1, 2\n2, 1\n3, 4\n4, 3\n"),
    "a.jsonl": (
        graphs,
        '{"num_nodes": 3, "edges": [[0, 1], [1, 2]], "node_features": [1.5, 2, 3]}\n{"num_nodes": 1}\n',
    ),
    "a.csv": (graphs, "id,smiles,y\na,CCO,1\nb,CCN,0\n"),
    "a.g6": (graphs, "DQc\nC~\n"),
    "f.jsonl": (
        factor_graphs,
        '{"num_variables": 3, "factors": {"f": {"scopes": [[0, 1], [2]], "features": [[1], [2]]}}}\n',
    ),
    "a.alist": (read_alist, HAMMING),
    "a.uai": (uai, "MARKOV\n2\n2 3\n2\n1 0\n2 0 1\n2\n0.5 1\n6\n1 2 3 4 5 0\n"),
    "a.LG": (uai, "BAYES\n2\n2 2\n2\n1 0\n2 0 1\n2\n-0.5 -1\n4\n0 -inf -2 -0.1\n"),
    "a.evid": (lambda path: read_evidence(path, GraphicalModel((2, 3, 2), (), ())), "2 0 1 1 2\n"),
    "a.qc": (read_alist, "4 2 3\n0 1 -1 2\n2 -1 0 1\n1 1 0 1\n"),
    "edge.csv": (graphs, "0,1\n1,2\n0,1\n"),
    "a.smi": (graphs, "C[C@H](N)O |&1:1| one\n[2H]Oc1ccccc1 two\n"),
    "a.sdf": (graphs, f"one{MOLFILE}> <y>\nyes\n\n$$$$\n"),
    "a.bvh": (bvh, BVH),
    "words.csv": (words, "1.5,-2,3\n4,5e-1,6\n"),
    "named.csv": (words, 'id;yes_0;yes_1;yes_2\n"a";1,5;-2;3\n"b";4;5e-1;6\n'),
    "pose.txt": (lambda path: read_exponential_map(File(path)).rotations.tolist(), "9,2,3,4,5,6,7,8,1\n" * 2),
}
FREE_FORMATS = [name for name in FORMATS if name != "a.sdf"]  # A molfile goes by fixed lines and columns.
JUNK = [
    *[
        "-1",
        "0",
        "7",
        "1e999",
        "nan",
        "inf",
        "1.5",
        "99999999999999999999999",
        "null",
        "true",
        "{}",
        "[]",
        "[[",
        "]",
        '"',
        "x",
        ";",
        ",",
        "#",
        "\x00",
        "²",
        "٣",
    ],
    *[
        "\t",
        "|",
        " ",
        "\r",
        "\ufeff",
        "\x1c",
        "\x85",
        "-inf",
        "1e-400",
        "1e38",
        "8192",
        "65536",
        "1,234",
        "0,5",
        "ERROR",
        "}",
    ],
    "",
    "\n",
    "9" * 5000,
]


@pytest.fixture(params=FORMATS)
def sample(request, tmp_path):
    read, text = FORMATS[request.param]
    files = {request.param: text} | COMPANIONS.get(request.param, {})
    for name, each in files.items():
        (tmp_path / name).write_text(each)

    def attempt(data, name=request.param):
        (tmp_path / name).write_bytes(data)
        try:
            return read(tmp_path / request.param)
        except InputError as error:
            assert str(tmp_path) in str(error)
            return None
        finally:
            if len(files) > 1:
                (tmp_path / name).write_text(files[name])

    assert attempt(text.encode())
    return attempt, text, files


def damaged(text, rng):
    """Tokens or whole lines are replaced, doubled or swapped; then perhaps a byte, and perhaps the end is cut off."""
    tokens = re.findall(rng.choice([r"[\w.]+|.", r"[\w.]+|.", r".", r"[^\n]*\n"]), text, re.DOTALL)
    for k in rng.choices(range(len(tokens)), k=rng.choice([1, 1, 2, 3, 8])):
        tokens[k] = rng.choice([rng.choice(JUNK), (tokens[k] * rng.choice([2, 2, 2, 300]))[:5000], rng.choice(tokens)])
    return damaged_bytes("".join(tokens).encode(), rng, 0.2)


def damaged_bytes(data, rng, chance):
    data = bytearray(data)
    while data and rng.random() < chance:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.1 else data)


@pytest.fixture
def rounds(request):
    """Counts the rounds. In a long run, one that takes ten seconds of CPU time has hung."""

    def hung(*_):
        pytest.fail("the reader hangs")

    def timed():
        signal.signal(signal.SIGPROF, hung)
        end = time.process_time() + SECONDS
        for count in itertools.takewhile(lambda _: time.process_time() < end, itertools.count()):
            signal.setitimer(signal.ITIMER_PROF, 10)
            yield count
        print(f"{request.node.name}: {count + 1} inputs in {SECONDS:.0f} s")

    yield timed() if SECONDS else range(5000 if LONG else 300)
    if SECONDS:
        signal.setitimer(signal.ITIMER_PROF, 0)


def test_damage_gives_a_result_or_a_message_and_never_a_traceback(sample, rounds):
    (attempt, _, files), rng, refused = sample, random.Random(SECONDS), 0
    for _ in rounds:
        name = rng.choice(list(files))
        refused += attempt(damaged(files[name], rng), name) is None
    assert refused > 30


def test_damage_to_an_archive_or_an_array_gives_a_result_or_a_message(tmp_path, rounds):
    text, rng, refused = FORMATS["a.txt"][1].encode(), random.Random(SECONDS), 0
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as opened:
        opened.writestr("a.txt", text)
    np.save(array := io.BytesIO(), np.eye(2))
    files = {"a.txt.gz": gzip.compress(text), "a.txt.xz": lzma.compress(text), "a.txt.bz2": bz2.compress(text)}
    files |= {"a.zip": archive.getvalue(), "a.npy": array.getvalue()}
    clean = graphs(written(tmp_path / "a.txt", text))
    for _ in rounds:
        name = rng.choice(list(files))
        file = written(tmp_path / name, damaged_bytes(files[name], rng, 0.6))
        try:
            assert words(file) if name == "a.npy" else graphs(file) == clean
        except InputError:
            refused += 1
    assert refused > 30


# Water and hydrogen cyanide.
QM9 = {
    **{"mol_id": [3, 5], "smiles": [b"O", b"C#N"], "num_atoms": [3, 3], "num_bonds": [2, 2]},
    **{"targets": [[1.5], [2.5]], "target_names": [b"mu"], "z": [8, 1, 1, 6, 7, 1]},
    **{"bond_atoms": [[0, 1], [0, 2], [0, 1], [0, 2]], "bond_type": [1, 1, 3, 1], "pos_e4": np.eye(6, 3, dtype=int)},
    **dict.fromkeys(["charge", "aromatic", "hybridization", "acceptor", "donor"], [0] * 6),
}


def npz(arrays):
    np.savez(archive := io.BytesIO(), **arrays)
    return archive.getvalue()


def test_damage_to_concatenated_arrays_gives_a_result_or_a_message(tmp_path, rounds):
    rng, refused, file = random.Random(SECONDS), 0, tmp_path / "a.npz"
    clean = graphs(written(file, npz(QM9)))
    assert [labels for *_, (labels, *_) in clean] == [["O"], ["C", "N"]]
    for _ in rounds:
        array = np.array(QM9[name := rng.choice(list(QM9))])
        changed = array.astype(object).ravel()
        changed[rng.randrange(array.size)] = rng.choice([-1, 0, 2, 99, 2**40, 1.5, np.nan, np.inf, "x"])
        changed = np.array(changed.tolist()).reshape(array.shape)
        reshaped = rng.choice([array[1:], np.concatenate([array, array]), array[0], array[:0], array[None]])
        whole, same_size = damaged_bytes(npz(QM9), rng, 0.6), npz(QM9 | {name: changed})
        data = rng.choice([whole, same_size, npz(QM9 | {name: reshaped})])
        try:
            found = graphs(written(file, data))
            assert data is same_size or found == clean, name
        except InputError as error:
            refused += 1
            assert str(file) in str(error)
    assert refused > 30


@pytest.mark.parametrize(
    "change", [{"z": [-2, 1, 1, 6, 7, 1]}, {"bond_type": [1, 1, -1, 1]}, {"num_atoms": [7, -1]}, {"charge": [0] * 7}]
)
def test_arrays_that_do_not_fit_together_are_refused(tmp_path, change):
    with pytest.raises(InputError, match="is not QM9 as arrays"):
        graphs(written(tmp_path / "a.npz", npz(QM9 | change)))


def written(file, data):
    file.write_bytes(data)
    return file


@pytest.mark.parametrize("sample", FREE_FORMATS, indirect=True)
def test_a_number_that_is_spoilt_is_never_read_as_another(sample):
    attempt, text, _ = sample
    clean = attempt(text.encode())
    for found in re.finditer(r"-?\d[\d.e-]*", text):
        for spoilt in (f"{found[0]}x", f"{found[0]}..", f"x{found[0]}", "nan", "1e999", "#N/A"):
            assert attempt(f"{text[: found.start()]}{spoilt}{text[found.end() :]}".encode()) in (None, clean), spoilt


@pytest.mark.parametrize("sample", FREE_FORMATS, indirect=True)
def test_any_way_of_saving_gives_the_clean_result_or_a_message(sample):
    attempt, text, _ = sample
    clean = attempt(text.encode())
    always = [text.replace("\n", "\r\n"), f"\ufeff{text}", text.replace("\n", "\n\n"), text.rstrip(), f"\n{text} \n"]
    assert [attempt(each.encode()) for each in always] == [clean] * len(always)
    others = [f"My data set\n{text}", text.replace(",", ";"), text.replace(" ", "\t"), text.replace(",", "\t")]
    assert all(attempt(data) in (None, clean) for data in [*map(str.encode, others), text.encode("utf-16")])


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_the_limits_refuse_before_any_large_allocation(tmp_path):
    files = {
        "nodes.txt": "1\n2000000000 1\n",
        "nodes.jsonl": '{"num_nodes": 2000000000}',
        "nodes.g6": "~~~~~~~~",
        "variables.f.jsonl": '{"num_variables": 2000000000}',
        "bits.alist": "2000000000 2000000000\n3 6\n",
        "variables.uai": "MARKOV 2000000000",
        "table.uai": f"MARKOV 60 {'2 ' * 60} 1 60 {' '.join(map(str, range(60)))} {2**60}",
        "states.uai": "MARKOV 1 2000000000 0",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "line.txt.gz").write_bytes(gzip.compress(b"1" * 10**6, 1) * 3000)
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("a.txt", "1")
        archive.filelist[0].file_size = 2**40
    with zipfile.ZipFile(tmp_path / "arrays.npz", "w") as archive, archive.open("mol_id.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)})
    program = """
import resource, sys
from pathlib import Path
from graphkiln.runtime import InputError
from graphkiln.runtime.tasks.factors.codec import read_factor_graphs
from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.readers import alist
from graphkiln.runtime.readers.graphs import graphs
from graphkiln.runtime.readers import uai
from graphkiln.runtime.readers.text.records import ReadOptions
import networkx

size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 300_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
readers = {"alist": alist.read_alist, "uai": uai.read_uai}
readers["f.jsonl"] = lambda p: list(read_factor_graphs(p, ReadOptions()))
other = lambda p: list(graphs.read_graphs(p, ReadOptions(), MoleculeStyle("basic", True, True)))
for path in Path(sys.argv[1]).iterdir():
    try:
        readers.get(path.name.partition(".")[2], other)(path)
    except InputError as error:
        print(path.name in str(error))
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.stdout == "True\n" * (len(files) + 3), done.stderr

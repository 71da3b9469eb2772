"""Seeded damage to a clean file of each format that graphkiln parses itself, and the limits under a cap on memory."""

import gzip
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from graphkiln.runtime import InputError
from graphkiln.runtime.tasks.decoding.alist import read_alist
from graphkiln.runtime.tasks.factors.codec import read_factor_graphs
from graphkiln.runtime.tasks.factors.graph import plain_factors
from graphkiln.runtime.tasks.factors.uai import read_uai
from graphkiln.runtime.tasks.graphs.graph import parts_of
from graphkiln.runtime.tasks.graphs.molecules import MoleculeStyle
from graphkiln.runtime.tasks.graphs.readers.graphs import read_graphs
from graphkiln.runtime.tasks.motion.readers import read_exponential_map
from graphkiln.runtime.text.files import File
from graphkiln.runtime.text.matrices import read_rows
from graphkiln.runtime.text.records import ReadOptions
from support import HAMMING, LONG


def graphs(path):
    records = read_graphs(path, ReadOptions(), MoleculeStyle("basic", False, False))
    return [
        (r.target, r.item.num_nodes, r.item.edges.tolist(), [x.tolist() for x in parts_of(r.item).values()])
        for r in records
    ]


def factor_graphs(path):
    items = [record.item for record in read_factor_graphs(path, ReadOptions())]
    return [(x.variable_features.tolist(), {k: plain_factors(f) for k, f in x.factors.items()}) for x in items]


def uai(path):
    model = read_uai(path)
    return model.cardinalities, model.scopes, [table.tolist() for table in model.tables]


TU = {"t_graph_indicator.txt": "1\n1\n2\n2\n", "t_graph_labels.txt": "1\n2\n", "t_node_labels.txt": "3\n4\n5\n6\n"}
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
    "words.csv": (lambda path: [row.tolist() for _, row in read_rows(path)], "1.5,-2,3\n4,5e-1,6\n"),
    "pose.txt": (lambda path: read_exponential_map(File(path)).rotations.tolist(), "1,2,3,4,5,6,7,8,9\n" * 2),
}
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
    "",
    "\n",
    "9" * 5000,
]


@pytest.fixture(params=FORMATS)
def sample(request, tmp_path):
    read, text = FORMATS[request.param]
    for name, companion in TU.items() if request.param == "t_A.txt" else ():
        (tmp_path / name).write_text(companion)

    def attempt(data):
        (tmp_path / request.param).write_bytes(data)
        try:
            return read(tmp_path / request.param)
        except InputError as error:
            assert request.param[0] in str(error)
            return None

    assert attempt(text.encode())
    return attempt, text


def test_damage_gives_a_result_or_a_message_and_never_a_traceback(sample):
    (attempt, text), rng, refused = sample, np.random.default_rng(0), 0
    for _ in range(5000 if LONG else 300):
        tokens = re.findall(r"[\w.]+|.", text, re.DOTALL)
        for k in rng.integers(len(tokens), size=rng.integers(1, 4)):
            tokens[k] = [JUNK[rng.integers(len(JUNK))], tokens[k] * 2, tokens[rng.integers(len(tokens))]][
                rng.integers(3)
            ]
        data = bytearray("".join(tokens).encode())
        if data and rng.random() < 0.2:
            data[rng.integers(len(data))] = rng.integers(256)
        refused += attempt(bytes(data[: rng.integers(len(data) + 1)] if rng.random() < 0.1 else data)) is None
    assert refused > 50


def test_a_number_that_is_spoilt_is_never_read_as_another(sample):
    attempt, text = sample
    clean = attempt(text.encode())
    for found in re.finditer(r"-?\d[\d.e-]*", text):
        for spoilt in (f"{found[0]}x", f"{found[0]}..", f"x{found[0]}", "nan", "1e999", "#N/A"):
            assert attempt(f"{text[: found.start()]}{spoilt}{text[found.end() :]}".encode()) in (None, clean), spoilt


def test_any_way_of_saving_gives_the_clean_result_or_a_message(sample):
    attempt, text = sample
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
from graphkiln.runtime.tasks.graphs.molecules import MoleculeStyle
from graphkiln.runtime.tasks.decoding import alist
from graphkiln.runtime.tasks.graphs.readers import graphs
from graphkiln.runtime.tasks.factors import uai
from graphkiln.runtime.text.records import ReadOptions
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

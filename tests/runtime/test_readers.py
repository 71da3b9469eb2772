import zipfile

import numpy as np
import pytest

from graphkiln.runtime import InputError
from graphkiln.runtime.items.graph import parts_of
from graphkiln.runtime.readers.alist import read_alist
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.text.matrices import read_rows
from graphkiln.runtime.readers.text.records import ReadOptions
from support import HAMMING, real_data

TEXT = "2\n3 1\n5 1 1\n6 2 0 2\n5 1 1\n1 -1\n6 0\n"
TEXT_GRAPHS = [(3, [[0, 1], [1, 2]], {"node_labels": [5, 6, 5]}, 1), (1, [], {"node_labels": [6]}, -1)]
TU = {
    "A": "1, 2\n2, 1\n3, 5\n5, 3\n",
    "graph_indicator": "1\n1\n2\n2\n2\n",
    "graph_labels": "+1\n-1\n",
    "node_labels": "0\n1\n2\n1\n0\n",
    "node_attributes": "0.5, 1\n1.5, 2\n2.5, 3\n3.5, 4\n4.5, 5\n",
    "edge_labels": "7\n7\n8\n8\n",
    "edge_attributes": "0.25\n0.25\n4\n4\n",
}
TU_GRAPHS = [
    (
        2,
        [[0, 1]],
        {"node_labels": [0, 1], "node_features": [[0.5, 1], [1.5, 2]], "edge_labels": [7], "edge_features": [[0.25]]},
        1,
    ),
    (
        3,
        [[0, 2]],
        {
            "node_labels": [2, 1, 0],
            "node_features": [[2.5, 3], [3.5, 4], [4.5, 5]],
            "edge_labels": [8],
            "edge_features": [[4]],
        },
        -1,
    ),
]
AS_SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "title": lambda text: "My data, second export\n" + text,
    "comment": lambda text: "# 3 4\n" + text,
    "no final newline": str.rstrip,
    "tabs": lambda text: text.replace(", ", " ").replace(" ", "\t"),
    "semicolons": lambda text: text.replace(", ", " ").replace(" ", ";").replace(".", ",").replace("\n", ";;\n"),
    "padded commas": lambda text: text.replace(", ", " ").replace(" ", ",").replace("\n", ",,\n"),
}


def read(path, **options):
    return [
        (r.item.num_nodes, r.item.edges.tolist(), {k: v.tolist() for k, v in parts_of(r.item).items()}, r.target)
        for r in read_graphs(path, ReadOptions(options))
    ]


def write(path, text):
    path.write_bytes(text.encode())
    return path


def write_tu(folder, save=str, **changes):
    for role, text in (TU | changes).items():
        if text is not None:
            write(folder / f"TOY_{role}.txt", save(text))
    return folder


@pytest.mark.parametrize("save", AS_SAVED.values(), ids=AS_SAVED)
def test_every_reader_takes_files_as_people_save_them(tmp_path, save):
    assert read(write(tmp_path / "graphs.txt", save(TEXT))) == TEXT_GRAPHS
    assert read(write_tu(tmp_path, save)) == TU_GRAPHS
    code = read_alist(write(tmp_path / "h.alist", save(HAMMING)))
    assert code.checks == ((0, 1, 2, 4), (0, 1, 3, 5), (0, 2, 3, 6), (2, 3, 4, 5))
    rows = read_rows(write(tmp_path / "words.csv", save("-1.5, 2\n0.25, 1e3\n")))
    assert [row.tolist() for _, row in rows] == [[-1.5, 2], [0.25, 1000]]


def test_a_zip_a_folder_and_a_file_read_alike(tmp_path):
    with zipfile.ZipFile(tmp_path / "tu.ZIP", "w") as archive:
        for role, text in TU.items():
            archive.writestr(f"TOY//toy_{role.upper()}.TXT", text)
            archive.writestr(f"__MACOSX/TOY/._TOY_{role}.txt", b"\0\5\x16\xff")
    with zipfile.ZipFile(tmp_path / "text.zip", "w") as archive:
        archive.writestr("TOY/TOY.txt", TEXT)
        archive.writestr("TOY/10fold_idx/test_idx-1.txt", "0\n1\n")
    write_tu(tmp_path)
    assert (
        read(tmp_path / "tu.ZIP") == read(tmp_path / "TOY_A.txt") == read(tmp_path / "TOY_node_labels.txt") == TU_GRAPHS
    )
    assert read(tmp_path / "text.zip") == TEXT_GRAPHS


def test_labels_can_be_swapped_and_parts_left_out(tmp_path):
    found = read(write_tu(tmp_path), label_map={"0": "1", "1": "0"}, ignore=("edge-labels", "node-features"))
    assert found[1][2] == {"node_labels": [2, 0, 1], "edge_features": [[4]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("0\n", "holds no items"),
        (TEXT.replace("2\n3 1", "3\n3 1"), "line 1: announces 3 graphs, but the file ends after 2"),
        (TEXT.replace("2\n3 1", "1\n3 1"), "line 6: more lines follow"),
        (TEXT.replace("6 2 0 2", "6 2 0 3"), "line 4: the neighbour 3 is out of range"),
        (TEXT.replace("6 2 0 2", "6 3 0 2"), "line 4: expected `label k` and k neighbours"),
        (TEXT.replace("6 2 0 2", "6 1 0 2"), "line 4: 1 values follow the 1 neighbours"),
        (TEXT.replace("6 2 0 2", "6 2 0 nan"), "line 4: expected a finite number, found 'nan'"),
        (TEXT.replace("1 -1\n6 0\n", "0 -1\n"), "line 6 .graph 1.: num_nodes is 0"),
        ("1\n999999999 0\n", "limit"),
    ],
)
def test_a_malformed_text_file_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "graphs.txt", text))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": "1, 2\n2, 1\n3, 6\n5, 3\n"}, r"TOY_A.txt, line 3: the edge \(3, 6\) is out of range"),
        ({"A": "0, 1\n1, 0\n2, 4\n4, 2\n"}, "line 1: .* numbered 1 to 5"),
        ({"A": "1, 2\n2, 1\n2, 3\n5, 3\n"}, "line 3: .* joins two graphs"),
        ({"graph_indicator": None}, "no _graph_indicator.txt"),
        ({"graph_indicator": "0\n0\n1\n1\n1\n"}, "line 1: it has graph 0; number the graphs from 1"),
        ({"node_labels": "0\n1\n"}, "has 2 rows, but needs one per node: 5"),
        ({"edge_labels": "7\n7\n8\n9\n"}, "graph 2: .* different edge_labels"),
        ({"node_attributes": "1, 2\n, 2\n"}, "line 2: expected a finite number, found an empty field"),
    ],
)
def test_a_malformed_tudataset_is_refused_by_place(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(write_tu(tmp_path, **changes))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends before"),
        (HAMMING[:-8], "ends before row 4"),
        (HAMMING.replace("3 4 5 6", "3 4 5 8"), "line 15: found 8 in row 4"),
        (HAMMING.replace("3 4 5 6", "3 4 5 7"), "disagree on row 4, column 6"),
        (HAMMING.replace("3 4 5 6", "3 4 5 5"), "lists 5 twice"),
        (HAMMING + "2\n", "line 16: 2 follows"),
    ],
)
def test_a_malformed_alist_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_alist(write(tmp_path / "h.alist", text))


def test_two_data_sets_in_one_folder_are_not_guessed_between(tmp_path):
    write(tmp_path / "one.txt", TEXT)
    write(tmp_path / "two.txt", TEXT)
    with pytest.raises(InputError, match="several data sets"):
        read(tmp_path)


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.save(tmp_path / "words.npy", np.array([[object()]]), allow_pickle=True)
    with pytest.raises(InputError, match=r"not a whole \.npy array"):
        list(read_rows(tmp_path / "words.npy"))


@pytest.mark.parametrize(
    ("name", "graphs", "mean_nodes"),
    [("benchmark/PTC", 344, 25.56), ("benchmark/MUTAG_dgcnn", 188, 17.93), ("tu/ENZYMES", 600, 32.63)],
)
def test_real_sets_have_their_published_sizes(name, graphs, mean_nodes):
    sizes = [graph[0] for graph in read(real_data(f"graphs/{name}.zip"))]
    assert (len(sizes), round(np.mean(sizes), 2)) == (graphs, mean_nodes)


@pytest.mark.parametrize(
    "row", ["#N/A,1,2", "#DIV/0!;1;2", "NA,NA,NA", "null,null,1", "####,1,2", '"1,234.5",1,2', "1,,2"]
)
def test_a_row_with_a_missing_or_ambiguous_value_is_never_skipped(tmp_path, row):
    for line, text in ((1, f"{row}\n4,5,6\n"), (2, f"4,5,6\n{row}\n")):
        with pytest.raises(InputError, match=f"line {line}: expected a finite number"):
            list(read_rows(write(tmp_path / "words.csv", text)))


@pytest.mark.parametrize("text", ["0,1,2\n1.5,2,3\n", "y0,y1,y2\n1.5,2,3\n", '####\n"1,5","2","3"\n'])
def test_a_header_is_no_word(tmp_path, text):
    assert [row.tolist() for _, row in read_rows(write(tmp_path / "words.csv", text))] == [[1.5, 2, 3]]

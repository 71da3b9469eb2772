"""Text as people save it: encodings, archives, dialects, headers, and what a cell says."""

import bz2
import gzip
import lzma
import unicodedata

import numpy as np
import pytest

from graphkiln.runtime import GraphkilnWarning, InputError, reading
from graphkiln.runtime.chemistry.molecules import MoleculeStyle
from graphkiln.runtime.readers.graphs.graphs import read_graphs
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.readers.text.matrices import read_rows, read_table, row_records
from graphkiln.runtime.readers.text.records import ReadOptions, Record
from graphkiln.runtime.tasks.graphs.classification import class_of
from graphkiln.runtime.tasks.graphs.regression import real_targets

pytestmark = pytest.mark.filterwarnings("error::graphkiln.runtime.GraphkilnWarning")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def rows_of(file):
    return [row.tolist() for _, row in read_rows(file)]


def molecules(file):
    return list(read_graphs(file, ReadOptions(), MoleculeStyle()))


# For each program: the cells before the names, a name, and the cells before and after row k's values.
HEADERS = {
    "names with spaces": ([], "bit {0}", [], []),
    "from 0": ([], "{0}", [], []),
    "from 1": ([], "{1}", [], []),
    "numpy.savetxt": ([], "{1:.2e}", [], []),
    "pandas": ([""], "{0}", ["{0}"], []),
    "pandas, saved twice": (["", "Unnamed: 0"], "{0}", ["{0}", "{0}"], []),
    "R's write.csv": (['""'], '"V{1}"', ['"{1}"'], []),
    "R's write.table": ([], '"V{1}"', ['"{1}"'], []),
    "MATLAB": ([], "Var{1}", [], []),
    "a log": (["frame", "snr"], "y[{0}]", ["{1}", "2.5"], []),
    "ours": (["id"], "llr_{0}", ["{0}"], ["True"]),
}


@pytest.mark.parametrize("width", [7, 96])
@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("program", HEADERS)
def test_a_header_and_an_index_are_no_part_of_the_words(saved, program, separator, width):
    lead, name, before, after = HEADERS[program]
    if separator in " \t" and "Unnamed: 0" in lead:
        lead, before = lead[:1], before[:1]
    words = np.random.default_rng(0).normal(size=(4, width)).round(3).tolist()
    lines = [[*lead, *(name.format(k, k + 1) for k in range(width)), *["codeword"] * len(after)]]
    lines += [[*(cell.format(k, k + 1) for cell in before), *map(str, word), *after] for k, word in enumerate(words)]
    text = "".join(separator.join(line) + "\n" for line in lines)
    text = text.replace(".", ",") if separator == ";" else text
    assert rows_of(saved(text)) == words
    assert rows_of(saved(f"\ufeff{text}" * 2)) == words * 2


@pytest.mark.parametrize("names", [range(2, 22), range(101, 121), range(19, -1, -1), range(20, 0, -1)])
def test_a_long_header_may_count_from_anywhere_and_downwards(saved, names):
    word = np.random.default_rng(0).normal(size=20).tolist()
    assert rows_of(saved(f"{str(list(names))[1:-1]}\n{str(word)[1:-1]}\n")) == [word[:: names.step]]


def test_no_later_row_that_numbers_the_columns_is_a_word(saved):
    word = np.random.default_rng(0).normal(size=20).tolist()
    names, from_0, from_1, down, row = (
        ",".join(map(str, cells)) + "\n"
        for cells in ([f"y{k}" for k in range(20)], range(20), range(1, 21), range(20, 0, -1), word)
    )
    for text in (names + from_0 + row * 2, from_0 + row + from_1 + row, row + from_0 + row):
        assert rows_of(saved(text)) == [word] * 2
    with pytest.raises(InputError, match="line 3: this header has the columns in another order"):
        rows_of(saved(down + row + from_1 + row))


def test_numbered_columns_are_read_by_their_numbers_and_ids_are_kept(saved):
    records = list(row_records(saved("id,y_2,y_0,y_1\n#1,3,1,2\n007,6,4,5\n# a note\n8,9,7,8\n")))
    assert [(r.id, r.item.tolist()) for r in records] == [("#1", [1, 2, 3]), ("007", [4, 5, 6]), (8, [7, 8, 9])]


@pytest.mark.parametrize(
    "first",
    [
        "ERROR,ERROR,ERROR",
        "ERROR,no signal",
        "ERROR,,",
        "Error: timeout",
        "ERR 17",
        "ERROR,1,2",
        "OVLD,OVLD,OVLD",
        "?,?,1",
    ],
)
def test_a_first_row_that_went_wrong_keeps_its_place(saved, first):
    bad, good = row_records(saved(f"{first}\n4.5,5,6\n"))
    assert ("line 1" in str(bad.item), good.id, good.item.tolist()) == (True, 1, [4.5, 5, 6])


def test_any_words_under_a_numbered_header_keep_their_place(saved):
    bad, good = row_records(saved("id,llr_0,llr_1,llr_2,error\nfirst,,,,no good\nsecond,1,2,3,\n"))
    assert (bad.id, type(bad.item), good.id, good.item.tolist()) == ("first", InputError, "second", [1, 2, 3])


def test_a_title_is_never_passed_over_in_silence(saved):
    with pytest.warns(GraphkilnWarning, match="line 1: passing over 'Second run'"):
        assert rows_of(saved("Second run\na,b\n1,2\n")) == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,5 2,5\n3 4\n", [[1.5, 2.5], [3, 4]]),
        ("1,234;0,5\n2;3,125\n", [[1.234, 0.5], [2, 3.125]]),
        ("1,234\t0,500\n", [[1.234, 0.5]]),
        ("1,234;-2,500\n", [[1.234, -2.5]]),
        ("1.234;-2.500\n", [[1.234, -2.5]]),
        ("1.5 2;\n3 4;\n", [[1.5, 2], [3, 4]]),
        ("1.5 2,,\n,,\n3 4,,\n", [[1.5, 2], [3, 4]]),
        ('"1.5 2"\n"3 4"\n', [[1.5, 2], [3, 4]]),
        ("1,5;\n2,5;\n", [[1.5], [2.5]]),
        ("1,2,3\n1,2,3\n", [[1, 2, 3]] * 2),
        ("sep=;\n1;2\n", [[1, 2]]),
        ("1,234\n5,678\n", [[1, 234], [5, 678]]),
        ("inf,-Inf,127\n+INF,-\N{INFINITY},-128\n", [[np.inf, -np.inf, 127], [np.inf, -np.inf, -128]]),
    ],
)
def test_the_dialect_is_the_files(saved, text, expected):
    assert rows_of(saved(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5,6\n7,5;8,5\n", "line 3: expected a finite number, found '5;8'"),
        ("1,5;2,5\n3,5;4,5\n1,2,3\n", "line 3: expected a finite number"),
        ("1,234\t2,500\n", "line 1: .* between thousands"),
        ("1.234;-2.500;17\n", "line 1: .* between thousands"),
        ("1,234;-2,500;17\n", "line 1: .* between thousands"),
        ("0,5;1.234\n", "line 1: .* between thousands"),
        ("1e999,1\n", "expected a finite number"),
        ("a0,a1,a2,note\n1,2,3,x,4\n1,2,3,x\n", "line 2"),
    ],
)
def test_a_line_in_another_dialect_is_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        rows_of(saved(text))


def test_a_long_table_reads_alike_in_blocks_and_by_row(saved):
    table = np.random.default_rng(0).integers(-99, 99, (20000, 2))
    lines = [f"{a}, {b}" for a, b in table]
    lines[9000] = f'# a note\n"{table[9000, 0]}",{table[9000, 1]}.0,,'
    np.testing.assert_array_equal(read_table(File(saved("\n".join(lines))), whole=True), table)
    lines[15000] = "1, 2.5"
    with pytest.raises(InputError, match="line 15002: expected a whole number"):
        read_table(File(saved("\n".join(lines))), whole=True)


@pytest.mark.parametrize("cell", ["", "?", "-", "--", ".", "NA", "n/a", "NaN", "NULL", "#N/A", "#DIV/0!", "<NA>", None])
def test_a_missing_label_is_none_for_classes_and_numbers_alike(cell):
    record = Record(None, fields={"y": cell})
    assert (class_of(record, "y"), real_targets(record, ["y"])) == (None, None)


@pytest.mark.parametrize("cell", ["Na", "#1", "#ff0000", "none", "K", "A-"])
def test_a_name_is_a_class(cell):
    assert class_of(Record(None, fields={"y": cell}), "y") == cell


def test_a_stored_model_keeps_the_classes_that_it_has():
    decomposed = unicodedata.normalize("NFD", "é")
    found = [class_of(Record(None, fields={"y": cell}), "y", ("?", decomposed)) for cell in ("?", "é", decomposed, "-")]
    assert found == ["?", decomposed, decomposed, None]


def test_a_named_table_has_one_decimal_mark(saved):
    records = molecules(saved("smiles;y\nC;0,5\nCC;1,234\nCCC;1.234,5\nCO;1.234\n"))
    assert [real_targets(record, ["y"]) for record in records[:3]] == [[0.5], [1.234], [1234.5]]
    with pytest.raises(InputError, match="between thousands"):
        real_targets(records[3], ["y"])


@pytest.mark.parametrize(
    "text", [",smiles,y\n0,CO,2\n", '"","smiles","y"\n"1","CO",2\n', '"smiles" "y"\n"1" "CO" 2\n', 'smiles,"y"\nCO,"2"']
)
def test_molecules_under_the_headers_of_pandas_and_r(saved, text):
    [record] = molecules(saved(text))
    assert (record.item.node_labels.tolist(), record.fields) == (["C", "O"], {"y": "2"})


def test_a_missing_smiles_in_a_single_column_keeps_its_place(saved):
    found = read_graphs(saved('smiles\nC\n""\n\nCO\n'), ReadOptions(keep_bad=True), MoleculeStyle())
    assert [(record.id, isinstance(record.item, InputError)) for record in found] == [(0, False), (1, True), (2, False)]
    assert len(molecules(saved("smiles,,\nC,,\n,,\nCO,,\n"))) == 2


def test_a_byte_that_is_no_text_harms_only_its_own_field(saved):
    assert len(molecules(saved("smiles,µg,°g\nC,1,2\n".encode("cp1252")))) == 1
    file = saved("id,smiles,note,y\na,CO,78 °C,tiède\n".encode("cp1252"))
    [record] = molecules(file)
    assert (record.id, record.item.num_nodes) == ("a", 2)
    with pytest.raises(InputError, match=r"the class .* --encoding cp1252"):
        class_of(record, "y")
    with reading(encoding="cp1252"):
        assert class_of(molecules(file)[0], "y") == "tiède"
    with pytest.raises(InputError, match=r"line 2: the id .* --encoding"):
        molecules(saved("name,smiles\ncaféine,C\nthé,C\n".encode("cp1252")))
    assert molecules(saved('{"num_nodes": 1, "note": "é"}'.encode("cp1252"), "g.jsonl"))[0].item.num_nodes == 1
    with pytest.raises(InputError, match="--encoding"):
        molecules(saved('{"num_nodes": 1, "node_labels": ["é"]}'.encode("cp1252"), "g.jsonl"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("top", ["", "\n"])
def test_utf_16_gets_a_message_that_names_the_flag(saved, encoding, top):
    file = saved(f"{top}1.5\t2\n".encode(encoding))
    with pytest.raises(InputError, match="--encoding utf-16"):
        rows_of(file)
    with reading(encoding=encoding):
        assert rows_of(file) == [[1.5, 2]]


@pytest.mark.parametrize("name", ["klingon", "hex", "a\0"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match="is no text encoding"), reading(encoding=name):
        pass


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("XZ", lzma), ("bz2", bz2)])
def test_a_packed_file_reads_as_the_plain_one_unless_it_is_cut_off(saved, suffix, library):
    packed = library.compress(b"smiles\nCO\n")
    assert molecules(saved(packed, f"t.csv.{suffix}"))[0].item.num_nodes == 2
    with pytest.raises(InputError, match="cannot be read"):
        molecules(saved(packed[:-4], f"t.csv.{suffix}"))


def test_a_monotonous_start_does_not_make_a_packed_file_too_large(saved):
    packed = gzip.compress(b"0,0\n" * 10**6) * 10 + gzip.compress(np.random.default_rng(0).bytes(5 * 10**6), 0)
    assert next(File(saved(packed, "t.csv.gz")).lines()) == (1, "0,0\n")


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(
    "notes",
    [
        ["Acme", '"', '"', "Other"],
        ['"', "x", '"', "y"],
        ['2"-isomer', '"A" form', "ok", '5"'],
        ['"open', "x", "y", "z"],
    ],
)
def test_a_stray_quote_joins_no_rows(saved, separator, notes):
    rows = zip("abcd", notes, ["C", "CC", "CCC", "CCCC"], strict=True)
    found = molecules(saved("".join(separator.join(row) + "\n" for row in [("id", "note", "smiles"), *rows])))
    assert [(r.id, r.fields["note"], r.item.num_nodes) for r in found] == list(
        zip("abcd", notes, [1, 2, 3, 4], strict=True)
    )


def test_a_cell_may_have_line_breaks_but_no_whole_rows(saved):
    [one, two] = molecules(saved('id,note,smiles\na,"first\nsecond, and ""third""",C\nb,,CC\n'))
    assert (one.fields["note"], two.id) == ('first\nsecond, and "third"', "b")
    with pytest.raises(InputError, match="line 2: a quote opens here and closes on line 3"):
        molecules(saved('id,note,smiles\na,"big,C\nb,6",CC\n'))


@pytest.mark.parametrize("first", ["np.float64(1.5),np.float64(2.5),np.float64(0.5)", ">127,x,y", "llr=-3,llr=2,llr=1"])
def test_a_first_row_with_the_shape_of_data_is_no_title(saved, first):
    with pytest.raises(InputError, match="line 1"):
        rows_of(saved(f"{first}\n1.5,2.5,3.5\n4.5,5.5,6.5\n"))


def test_a_molecule_above_the_header_is_no_title(saved):
    with pytest.raises(InputError, match="line 1: this looks like a row"):
        molecules(saved("a,CCO\nid,smiles\nb,CC\n"))

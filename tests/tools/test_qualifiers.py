"""A bound, or a value in another unit, is never learnt as an exact one."""

import numpy as np
import pytest

from graphkiln.runtime import InputError, read_graphs
from graphkiln.train import train

TINY = {"width": 4, "blocks": 1, "epochs": 1, "targets": ["Value"]}


def table(folder, header, cells):
    rows = [f"{'C' * (k + 1)}O;{k + 0.5};{cells[k % len(cells)]}" for k in range(24)]
    (folder / "t.csv").write_text("\n".join([f"Smiles;Value;{header}", *rows]))
    return folder / "t.csv"


@pytest.mark.parametrize("recipe", ["molecule-regression", "graph-regression"])
@pytest.mark.parametrize(
    ("column", "cells", "good"),
    [
        ("Relation", ["'='", "'>'"], "="),
        ("flag", ["", "<="], ""),
        ("Units", ["nM", "ug.mL-1"], "nM"),
        ("note", ["exact", ">"], "exact"),
        ("relation", ["0", ">"], "0"),
        ("qualifier", ["", "<LOQ"], ""),
    ],
)
def test_the_column_is_named_with_its_values_and_the_setting(recipe, column, cells, good, tmp_path):
    file = table(tmp_path, column, cells)
    with pytest.raises(InputError, match=rf"""'{column}' holds .*\(12\).*\(12\).*where={{"{column}"="{good}"}}"""):
        train(recipe, file, out=tmp_path / "c", settings=TINY)
    splits = train(recipe, file, out=tmp_path / "c", settings=TINY | {"where": {column: good}}).splits
    assert len(splits.train + splits.validation + splits.test) == 12


def test_the_remedy_works_as_it_is_printed_and_the_model_keeps_it(cli, tmp_path):
    file = table(tmp_path, "Standard Relation;Standard Units", ["=;nM", "=;nM", ">;nM", "=;uM"])
    command = (
        "train",
        "molecule-regression",
        "--data",
        file,
        "--target",
        "Value",
        "--set=epochs=1",
        "--out",
        tmp_path / "c",
    )
    setting = cli(*command).err.partition("--set '")[2].partition("'.")[0]
    assert cli(*command, "--set", setting).status == 0
    assert cli("evaluate", tmp_path / "c", "--data", file, "--set=split=all", "--json").json["scores"][0]["items"] == 12


def test_values_in_python_take_a_list_and_refuse_bounds(tmp_path):
    data = read_graphs(table(tmp_path, "b", ["7"]))
    np.testing.assert_array_equal(data.values(["Value", "b"]), [[k + 0.5, 7] for k in range(24)])
    np.testing.assert_array_equal(data.values("Value", "b"), data.values(["Value", "b"]))
    file = table(tmp_path, "relation", ["=", ">"])
    with pytest.raises(InputError, match=r"read_graphs\(path, where="):
        read_graphs(file).values("Value")
    assert read_graphs(file, where={"relation": "="}).values("Value").ravel().tolist() == [
        k + 0.5 for k in range(0, 24, 2)
    ]


def test_only_a_column_of_numbers_can_own_the_units(tmp_path):
    with pytest.raises(InputError, match="several units"):
        read_graphs(table(tmp_path, "assay;assay_unit", ["A;nM", "A;uM"])).values("Value")
    assert len(read_graphs(table(tmp_path, "dose;dose_unit", ["1;nM", "2;uM"])).values("Value")) == 24

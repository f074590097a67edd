"""Tables of expression as people save them, and tables that are safe to open."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import dense

import scdimred as sd
from scdimred.io import wide_tables
from scdimred.io.tables import write_csv

GENES, VALUES = ["NA", "1-Mar", "0012"], [[0, 1.5, 3], [2, 0, -40.25]]
CLEAN = "gene,a,b\nNA,0,2\n1-Mar,1.5,0\n0012,3,-40.25\n"


def read(folder, text, **arguments):
    (folder / "table.csv").write_bytes(text.encode())
    return sd.read(folder / "table.csv", **arguments)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("gene", "GENE"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        "Counts, by Ann\n\n" + CLEAN.replace("\n1", "\n\n,,\n1"),
        "Counts,,\n,,\n" + CLEAN,
        "# made by a program\n" + CLEAN,
        '"gene","a","b"\n"NA","0","2"\n"1-Mar","1,5","0"\n"0012","3","-40,25"\n',
        "sample,NA,1-Mar,0012\na,0,15e-1,+3\nb,2.0,0,-40.25\n",
        "a,b,gene\n0,2,NA\n1.5,0,1-Mar\n3,-40.25,0012\n",
        "cell,gene,count\na,NA,0\na,1-Mar,1.5\nb,NA,2\nb,0012,-40.25\na,0012,3\n",
    ],
)
def test_forms_of_one_table(text, tmp_path):
    adata = read(tmp_path, text)
    assert (list(adata.obs_names), list(adata.var_names), dense(adata.X).tolist()) == (["a", "b"], GENES, VALUES)
    assert not len(adata.obs.columns) + len(adata.var.columns)


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_short_header_of_r(separator, tmp_path):
    adata = read(tmp_path, '"a" "b"\n"Actb" 1 2\n"Gapdh" 3 4\n'.replace(" ", separator))
    assert (list(adata.obs_names), dense(adata.X).tolist()) == (["a", "b"], [[1, 3], [2, 4]])


@pytest.mark.parametrize("seed", range(4))
def test_any_numbers_read_as_python_reads_them(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(wide_tables, "PIECE_CHARACTERS", 3000)
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(70, 30)) * 10.0 ** rng.integers(-20, 20, (70, 30)) * (rng.random((70, 30)) < 0.5)
    text = pd.DataFrame(values).add_prefix("c").to_csv(float_format=[None, "%.18e", "%.30f", "%g"][seed])
    expected = np.array([row[1:] for row in csv.reader(text.splitlines()[1:])], float).astype("f4")
    np.testing.assert_array_equal(dense(read(tmp_path, text, orientation="genes_by_cells").X), expected.T)


@pytest.mark.parametrize("layout", ["names first", "no names", "diagnosis first", "transposed"])
def test_a_diagnosis_becomes_an_annotation(layout, tmp_path):
    values = np.random.default_rng(0).normal(size=(40, 6)).round(3)
    table = pd.DataFrame(values, [f"P{i}" for i in range(40)], list("uvwxyz"))
    table.insert(0 if layout == "diagnosis first" else 6, "Cancer", ["Yes", "No"] * 20)
    adata = read(tmp_path, table.T.to_csv() if layout == "transposed" else table.to_csv(index=layout == "names first"))
    np.testing.assert_array_equal(dense(adata.X), values.astype("f4"))
    assert list(adata.obs["Cancer"]) == ["Yes", "No"] * 20


def test_the_bulk_example_finds_a_planted_gene(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 60)).round(2)).add_prefix("probe ")
    table["probe 17"] += [4, -4] * 20
    table.assign(Cancer=["Yes", "No"] * 20).to_csv(tmp_path / "expression.csv", index=False)
    sd.run(shutil.copy(Path(__file__).parents[1] / "configs" / "bulk_panel.yaml", tmp_path))
    panel = sd.read(tmp_path / "results" / "bulk_panel" / "result.zarr").uns["select_features"]
    assert panel["genes"][0] == "probe 17"
    assert panel["held_out_score"] > 0.8


def test_annotations_that_are_numbers(tmp_path):
    adata = read(tmp_path, "sample,Cancer,dose,ACTB\na,0,5,7\nb,1,6,8\n", annotations=["dose"])
    assert (adata.obs.to_numpy().tolist(), list(adata.var_names)) == ([[0, 5], [1, 6]], ["ACTB"])
    adata = read(tmp_path, "Geneid\tChr\tStart\tLength\ta.bam\nx\tchr1\t5\t90\t7\n__no_feature\tNA\t0\t0\t8\n")
    assert (dense(adata.X).tolist(), list(adata.var), list(adata.obs)) == (
        [[7]],
        ["Chr", "Start", "Length"],
        ["__no_feature"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",a,b\nx,1,2\ny,3,4\n", "orientation="),
        ("cell,AAACCCGG,AAACCCGT\nx,1,2\ny,3,4\n", "orientation="),
        (CLEAN.replace("1.5", "1.5x"), r"Line 3.*'1\.5x' in column 'a'"),
        (CLEAN.replace("1.5", ""), "Line 3.*no value"),
        (CLEAN.replace("1.5", "1,5"), "Line 3.*4 fields"),
        (CLEAN[:-8], "Line 4.*2 fields"),
        (CLEAN + "Total,4.5,-38.25\n", "'Total'"),
        ("gene;a;b\nx;1.234;2\ny;3;4\n", r"'1\.234' on line 2.*thousands"),
        ('gene,a,b\nx,"1,234",2\ny,3,4\n', "thousands"),
        ("gene;a;b\nx;1.234;2,5\ny;3;4\n", "thousands"),
        ("x,1,2\ny,3,4\nz,5,6\n", "orientation="),
        ("Actb,1,0,0\nGapdh,3,4,0\nMalat1,5,6,1\n", "first row"),
        ("cell,type\na,T\nb,B\n", "obs="),
    ],
)
def test_what_is_unclear_is_refused(text, message, tmp_path):
    with pytest.raises(sd.InputError, match=message):
        read(tmp_path, text)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    frame = pd.DataFrame({"=a": [-1.5, 2], "b": pd.Categorical(["@x", None]), "c": ["-1", "a=b"]}, ["=1+1", "+g"])
    write_csv([frame[:1], frame[1:]], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["", "'=a", "b", "c"],
            ["'=1+1", "-1.5", "'@x", "'-1"],
            ["'+g", "2.0", "", "a=b"],
        ]

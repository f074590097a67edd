"""Tables of expression as people save them, and tables that are safe to open."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import dense, shared

import scdimred as sd
from scdimred.adapter.lazy.origin import origin_of
from scdimred.io.delimited import DELIMITERS, split_line, write_csv
from scdimred.io.formats import wide_tables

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
    sd.run(shutil.copy(Path(__file__).parents[2] / "configs" / "bulk_panel.yaml", tmp_path))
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
        ("cell,x,y\na,1.5,2\nb,3,4\n", "positions of cells"),
        ("geneID\tx\ty\tMIDCount\nACTB\t10\t20\t1\nMYC\t10\t20\t2\n", "positions of transcripts"),
        ("gene,global_x,global_y,qv\nACTB,1.5,2,40\nMYC,3,4,31\n", "positions of transcripts"),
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


@pytest.mark.parametrize("seed", range(5))
def test_lines_split_as_the_csv_module_splits_them(seed):
    rng, delimiter = np.random.default_rng(seed), DELIMITERS[seed]
    for _ in range(300):
        fields = ["".join(rng.choice(list('ab", ;|\t'), rng.integers(1, 6))) for _ in range(rng.integers(1, 5))]
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=int(rng.integers(2))).writerow(fields)
        text = line.getvalue().strip() if delimiter == " " else line.getvalue()
        expected = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        assert split_line(line.getvalue(), delimiter) == [field.strip() for field in expected]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    "samples",
    ["Normal Tumor Control Treatment", "Tumor Treatment", "Patient Donor Tissue Batch", "Start Mid End", "X Y Blank1"],
)
def test_samples_may_be_named_like_annotations(samples, given, transposed, tmp_path):
    samples, genes = samples.split(), ["ACTB", "TP53", "MYC"]
    values = np.random.default_rng(0).integers(1, 90, (len(samples), 3))
    table = pd.DataFrame(values, samples, genes)
    text = table.to_csv(index_label="sample") if transposed else table.T.to_csv(index_label="gene")
    orientation = "cells_by_genes" if transposed else "genes_by_cells"
    adata = read(tmp_path, text, orientation=orientation if given else None)
    assert (list(adata.obs_names), list(adata.var_names), dense(adata.X).tolist()) == (samples, genes, values.tolist())


def test_a_sample_named_tumor_is_no_evidence_of_orientation(tmp_path):
    with pytest.raises(sd.InputError, match="orientation="):
        read(tmp_path, ",Normal,Tumor\nfoo,1,2\nbar,3,4\n")
    adata = read(tmp_path, "Patient,Control,gene\n5,1,ACTB\n9,2,MYC\n7,3,LYZ\n")
    assert (list(adata.obs_names), list(adata.var_names)) == (["Patient", "Control"], ["ACTB", "MYC", "LYZ"])


@pytest.mark.parametrize("layout", ["first", "last", "transposed"])
@pytest.mark.parametrize(
    "headings",
    [
        "x y",
        "X Y Z",
        "row col",
        "x_centroid y_centroid",
        "CenterX_global_px CenterY_global_px",
        "center_x min_y volume",
        "array_row pxl_col_in_fullres in_tissue",
        "xcoord y_um fov",
        "nCount_RNA UMAP_1",
    ],
)
def test_positions_are_annotations(headings, layout, tmp_path):
    genes, cells = ["ACTB", "LYZ", "MYC"], ["cell1", "cell2", "cell3", "cell4"]
    values = pd.DataFrame(np.random.default_rng(0).poisson(3, (4, 3)), cells, genes)
    places = pd.DataFrame(dict.fromkeys(headings.split(), (1, 0, 3, 2)), cells)
    table = pd.concat([values, places] if layout == "last" else [places, values], axis=1)
    adata = read(tmp_path, (table.T if layout == "transposed" else table).to_csv())
    assert (list(adata.obs_names), list(adata.var_names)) == (cells, genes)
    assert (dense(adata.X).tolist(), adata.obs.to_dict()) == (values.to_numpy().tolist(), places.to_dict())


@pytest.mark.parametrize("heading", ["Cell_Index", "EntityID", "cell_id", "Cell No.", "idx", "Unnamed: 0"])
def test_an_index_names_the_cells(heading, tmp_path):
    for text in (f"{heading},ACTB,LYZ\n71,1,2\n8,3,4\n", f"x,y,{heading},ACTB,LYZ\n1.5,2,71,1,2\n2.5,4,8,3,4\n"):
        adata = read(tmp_path, text)
        assert (list(adata.obs_names), dense(adata.X).tolist()) == (["71", "8"], [[1, 2], [3, 4]])


def test_genes_that_are_named_like_positions_stay_genes(tmp_path):
    genes = ["IDS", "ID1", "y", "z", "row", "yin", "XIN", "MAX", "CENPX", "SPX", "Pos1", "blanks", "X1", "ACTB"]
    table = pd.DataFrame(np.random.default_rng(0).poisson(3, (9, len(genes))), columns=genes)
    assert list(read(tmp_path, table.to_csv(index_label="cell")).var_names) == genes


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "column", [np.arange(9), np.arange(9) ** 2, np.arange(9) * 7919 % 10007 + 5000, np.arange(9) * 7 % 9 + 0.25]
)
def test_a_column_that_only_looks_like_an_index_is_asked_about(column, last, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).poisson(3, (9, 3)), columns=["ACTB", "LYZ", "MYC"])
    table.insert(3 * last, "nr", column)
    with pytest.raises(sd.InputError, match=r"annotations=\['nr'\]"):
        read(tmp_path, text := table.to_csv(index=False))
    assert read(tmp_path, text, annotations=["nr"]).obs["nr"].tolist() == column.tolist()
    origin = origin_of(read(tmp_path, text, annotations=[]))
    assert dense(sd.read(origin.source, **origin.arguments).X).tolist() == table.to_numpy().tolist()


def test_no_real_gene_is_taken_for_an_annotation_or_a_control(tmp_path):
    genes = [
        *sd.read(shared("labelled/pbmc3k.h5ad")).var_names,
        *sd.read(shared("labelled/baron_mouse1.h5ad")).var_names,
    ]
    table = pd.DataFrame(1, ["cell1", "cell2"], list(dict.fromkeys(genes)))
    for each in (table, table.T):
        assert list(read(tmp_path, each.to_csv()).var_names) == list(table)


def test_any_heading_that_ends_in_an_index_or_a_position_is_no_gene(tmp_path):
    others = ["bin_x", "bin_y", "field_id", "umi index", "Sample_Tag", "z_level", "position", "lane"]
    genes = ["ACTB", "Y_RNA", "H1-X", "dm6_y", "hg19_IDS", "CD3D"]
    table = pd.DataFrame(np.random.default_rng(0).integers(1, 5, (12, 14)), columns=[*others, *genes])
    table.rename(index="cell{}".format).to_csv(tmp_path / "cells.csv", index_label="barcode")
    adata = sd.read(tmp_path / "cells.csv")
    assert (list(adata.var_names), list(adata.obs)) == (genes, others)

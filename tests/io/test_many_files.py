"""Many files as one, and labels from a table."""

import resource
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse as sp
from support import counts, dense, logged

import scdimred as sd
from scdimred.adapter.lazy.origin import origin_of
from scdimred.files.info import describe
from scdimred.files.reading import read_counts


def sample(path, values, genes=None, ids=None, cells=None, form=sp.csr_matrix, **more):
    var = pd.DataFrame(
        {} if ids is None else {"gene_ids": ids}, index=genes or [f"G{j}" for j in range(len(values[0]))]
    )
    obs = pd.DataFrame(more.pop("obs", {}), index=cells or [f"c{i}" for i in range(len(values))])
    path.parent.mkdir(exist_ok=True)
    ad.AnnData(form(np.array(values, "f4")), obs, var, **more).write_h5ad(path)
    return path


@pytest.fixture
def pair(tmp_path):
    return [
        sample(
            tmp_path / "a.h5ad",
            [[1, 2, 3], [4, 5, 6]],
            ["A", "B", "C"],
            ["ENSG000001.1", "ENSG000002.1", "ENSG000003.1"],
            obs={"kind": ["t", "t"], "n": [1, 2]},
        ),
        sample(
            tmp_path / "b.h5ad",
            [[7, 8, 9]],
            ["D", "renamed", "B"],
            ["ENSG000004.2", "ENSG000003.2", "ENSG000002.2"],
            form=sp.csc_matrix,
            obs={"kind": ["u"]},
        ),
    ]


def test_genes_align_by_id(pair, caplog):
    adata = sd.read(pair)
    assert dense(adata.X).tolist() == [[2, 3], [5, 6], [9, 8]]
    assert (list(adata.var_names), list(adata.obs_names)) == (["B", "C"], ["c0-a", "c1-a", "c0-b"])
    assert (list(adata.obs["sample"]), list(adata.obs["kind"])) == (list("aab"), list("ttu"))
    np.testing.assert_array_equal(adata.obs["n"], [1, 2, np.nan])
    assert "not in every sample: 2 of 4" in caplog.text


def test_union(pair):
    adata = sd.read(pair, join="outer")
    assert dense(adata.X).tolist() == [[1, 2, 3, 0], [4, 5, 6, 0], [0, 9, 8, 7]]
    assert adata.var["n_samples_measured"].to_dict() == {"A": 1, "B": 2, "C": 2, "D": 1}


def test_symbols_serve_where_ids_are_lacking(pair, tmp_path):
    other = sample(tmp_path / "c.h5ad", [[1, 2]], ["C", "A"])
    assert dense(sd.read([pair[0], other]).X).tolist() == [[1, 3], [4, 6], [2, 1]]
    with pytest.raises(sd.InputError, match="No gene is in every sample"):
        sd.read([pair[1], other])


def test_shards_give_the_whole(tmp_path):
    values = counts(300)
    for number, rows in enumerate(np.array_split(np.arange(300), 11)):
        sample(
            tmp_path / f"part{number}.h5ad",
            values[rows],
            cells=[f"c{i}" for i in rows],
            layers={"half": values[rows] // 2},
            obsm={"xy": values[rows, :2]},
        )
    adata = sd.read(tmp_path / "part*.h5ad")
    assert list(adata.obs_names) == [f"c{i}" for i in range(300)]
    np.testing.assert_array_equal(dense(adata[::-7, 5:].X), values[::-7, 5:])
    np.testing.assert_array_equal(dense(adata.layers["half"]), values // 2)
    np.testing.assert_array_equal(adata.obsm["xy"], values[:, :2])
    assert len(origin_of(adata).source) == 11
    assert "300 cells" in describe(tmp_path)


def test_many_files_need_few_handles(tmp_path):
    first = sample(tmp_path / "0.h5ad", [[1, 2]])
    for number in range(1, 200):
        shutil.copy(first, tmp_path / f"{number}.h5ad")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        assert dense(sd.read(tmp_path).X).sum() == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    "text",
    [
        "sample,path,dose,donor\nx,a.h5ad,0.5,007\ny,b.h5ad,2,012\n",
        "\ufeffOur samples;;;\r\n;;;\r\nSample ID;PATH;dose;donor\r\n"
        "x; a.h5ad ;0,5;007\r\n;;;\r\ny;.\\b.h5ad;2;012\r\n",
    ],
)
def test_sample_sheet(text, pair, tmp_path):
    (tmp_path / "sheet.csv").write_bytes(text.encode())
    obs = sd.read(tmp_path / "sheet.csv").obs
    assert obs[["sample", "dose", "donor"]].to_numpy().tolist() == [["x", 0.5, "007"]] * 2 + [["y", 2, "012"]]


def test_samples_of_one_name_take_their_folders(tmp_path):
    paths = [sample(tmp_path / folder / "data.h5ad", [[1]], obs={"sample": ["own"]}) for folder in ("x", "y")]
    assert sd.read(paths).obs[["sample", "sample_original"]].to_numpy().tolist() == [["x", "own"], ["y", "own"]]
    with pytest.raises(sd.InputError, match="twice"):
        sd.read([paths[0], paths[0]])


def test_each_file_gives_its_own_counts(tmp_path):
    sample(tmp_path / "a.h5ad", counts(9))
    sample(tmp_path / "b.h5ad", logged(counts(9)), layers={"counts": counts(9)}, uns={"log1p": {"base": 2}})
    with pytest.raises(sd.InputError, match="recorded as counts"):
        sd.read(tmp_path)
    origin = origin_of(read_counts(tmp_path))
    np.testing.assert_array_equal(dense(sd.read(origin.source, **origin.arguments).X), np.vstack([counts(9)] * 2))


@pytest.mark.parametrize(
    "text",
    [
        "barcode,type,score\nc2,T,0.5\nc9,T,1\nc0,B,2\n",
        '"","type","score"\n"c2","T",0.5\n"c9","T",1\n"c0","B",2\n',
        '"type" "score"\n"c2" "T" 0.5\n"c9" "T" 1\n"c0" "B" 2\n',
        ",type,cell,score\n0,T,c2,0.5\n1,T,c9,1\n2,B,c0,2\n",
        "\ufeffLabels of run 3\r\n\r\nBARCODE;type;score;\r\nc2 ;T;0,5;\r\n;;;\r\nc9;T;1;\r\nc0; B;2;\r\n",
    ],
)
def test_labels_join_on_names(text, tmp_path):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    adata = sd.read(sample(tmp_path / "a.h5ad", counts(3)), obs=tmp_path / "labels.csv")
    assert list(adata.obs) == ["type", "score"]
    assert list(adata.obs["type"].astype(object).fillna("none")) == ["B", "none", "T"]
    np.testing.assert_array_equal(adata.obs["score"], [2, np.nan, 0.5])
    assert adata.uns["scdimred"]["obs_table"] == {"matched": 2, "unmatched_cells": 1, "unmatched_rows": 1}


def test_labels_of_repeated_barcodes_need_their_sample(pair, tmp_path):
    (tmp_path / "labels.csv").write_text("cell,orig.ident,cluster\nc0,b,1\nc0,a,2\n")
    assert sd.read(pair, obs=tmp_path / "labels.csv").obs["cluster"].fillna(0).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cell,type\nAAA,T\n", "'c0'.*'AAA'"),
        (",type\n0,T\n1,T\n2,B\n", "No cell"),
        ("cell,type\nc0,T\nc0,B\n", "'c0' more than one 'type'"),
        ("c0,T\nc1,B\n", "starts with the cell 'c0'"),
        ("c0,T\nc1,T\nc2,T\n", "starts with the cell 'c0'"),
        ("cell,type\nc0,T\nc1,T, naive\nc2,B\n", "quotes"),
        ('cell,n\nc0,"1,234"\nc1,5\n', "thousands"),
        ("cell;n\nc0;1.200\nc1;800\n", "thousands"),
        ("cell;score;n\nc0;0,5;1.251\nc1;2,25;2.304\n", "'n'.*'1.251'.*thousands"),
        ("cell\tscore\tn\nc0\t0,5\t1.251\nc1\t2\t2000\n", "'n'.*'1.251'.*thousands"),
        ("cell;n\nc0;1.251\nc1;800\n", "thousands"),
        ("", "no table"),
    ],
)
def test_bad_labels(text, message, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(sd.InputError, match=message):
        sd.read(sample(tmp_path / "a.h5ad", counts(3)), obs=tmp_path / "labels.csv")


@pytest.mark.parametrize("text", ["cell,n\nc0,1.251\n", "cell;score;n\nc0;0.5;1.251\n"])
def test_points_are_decimal_where_the_table_has_no_decimal_commas(text, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    assert sd.read(sample(tmp_path / "a.h5ad", [[1]]), obs=tmp_path / "labels.csv").obs["n"].tolist() == [1.251]


def test_thousands_beside_decimal_commas_in_other_tables(pair, tmp_path):
    for text in ("path;dose;n\na.h5ad;0,5;1.251\n", "cell\tn\tACTB\tLYZ\nc0\t1.251\t0,5\t1\n"):
        (tmp_path / "table.csv").write_text(text)
        with pytest.raises(sd.InputError, match=r"'1\.251'.*thousands"):
            sd.read(tmp_path / "table.csv", annotations=["n"] if "cell" in text else None)


@pytest.mark.parametrize(
    "ids",
    [
        (
            ["unknown_00000", "unknown_00001", "unknown_00002", "unknown_00003"],
            ["unknown_00000", "unknown_00001", "unknown_00002"],
        ),
        (list("1234"), list("123")),
        (["g1", "g3", "g4", "g9"], ["g1", "g3", "g9"]),  # numbered, and then filtered
        (["60", "915", "4069", "4818"], ["ENSG00000075624", "ENSG00000090382", "ENSG00000105374"]),
        (["ACTB", "CD3D", "LYZ", "NKG7"], ["ENSG00000075624", "ENSG00000090382", "ENSG00000105374"]),
    ],
)
def test_ids_that_mean_nothing_between_samples_give_way_to_symbols(ids, tmp_path):
    sample(tmp_path / "a.h5ad", [[1, 20, 300, 4000]], ["ACTB", "CD3D", "LYZ", "NKG7"], ids[0])
    sample(tmp_path / "b.h5ad", [[2, 301, 4001]], ["ACTB", "LYZ", "NKG7"], ids[1])
    adata = sd.read(tmp_path)
    assert (list(adata.var_names), dense(adata.X).tolist()) == (
        ["ACTB", "LYZ", "NKG7"],
        [[1, 300, 4000], [2, 301, 4001]],
    )


def test_genes_whose_names_only_number_them(tmp_path):
    for name, symbols in (("a", ["ACTB", "LYZ"]), ("b", ["LYZ", "ACTB"])):
        ad.AnnData(np.array([[1.0, 2]]), var={"gene_name": symbols}).write_h5ad(tmp_path / f"{name}.h5ad")
    assert dense(sd.read(tmp_path).X).tolist() == [[1, 2], [2, 1]]
    with pytest.raises(sd.InputError, match="only numbered"):
        sd.read([sample(tmp_path / f"{n}.h5ad", [range(n)], list("012")[:n]) for n in (2, 3)])


@pytest.mark.parametrize("join", ["inner", "outer"])
@pytest.mark.parametrize("other", ["mouse", "fly", "mouse in capitals"])
def test_two_species_are_refused(other, join, tmp_path):
    human = ["C3", "F8", *(f"SLC{n}A1" for n in range(200))]
    genes = {"mouse": [each.capitalize() for each in human], "fly": ["C3", "F8", *(f"CG{n}" for n in range(200))]}
    ids = [[f"{prefix}{n:011}" for n in range(202)] if other not in genes else None for prefix in ("ENSG", "ENSMUSG")]
    sample(tmp_path / "a.h5ad", [range(202)], human, ids[0])
    sample(tmp_path / "b.h5ad", [range(202)], genes.get(other, human), ids[1])
    with pytest.raises(sd.InputError, match="one species"):
        sd.read(tmp_path, join=join)
    panel = sample(tmp_path / "c.h5ad", [[1, 2]], human[:2])
    assert sd.read([tmp_path / "a.h5ad", panel]).n_vars == 2


@pytest.mark.parametrize("opened", [ad.read_h5ad, sd.read])
@pytest.mark.parametrize("how", ["inner", "outer"])
def test_anndata_objects_join_as_their_files_do(opened, how, pair):
    adata, expected = sd.read({"a": opened(pair[0]), "b": opened(pair[1])}, join=how), sd.read(pair, join=how)
    np.testing.assert_array_equal(dense(adata.X), dense(expected.X))
    pd.testing.assert_frame_equal(adata.obs, expected.obs)
    pd.testing.assert_frame_equal(adata.var, expected.var)
    with pytest.raises(sd.InputError, match="Paths and AnnData objects cannot be joined"):
        sd.read([pair[0], opened(pair[1])])


def test_a_list_of_anndata_objects_after_steps(tmp_path):
    values, cells = counts(40), [f"c{i}" for i in range(40)]
    path = sample(tmp_path / "a.h5ad", values, cells=cells, layers={"counts": values}, obsm={"spatial": values[:, -2:]})
    parts = [sd.read(path)[9::-1].copy(), ad.read_h5ad(path)[30:].copy()]
    rows, fresh = np.r_[9:-1:-1, 30:40], sd.read(path)
    for part in parts:
        sd.pp.normalize_total(part, target_sum=1e4)
        sd.pp.log1p(part)
    adata = sd.read(parts)
    assert list(adata.obs_names) == [cells[row] for row in rows]
    assert list(adata.obs["sample"]) == ["0"] * 10 + ["1"] * 10
    assert all("sample" not in part.obs for part in parts)
    np.testing.assert_allclose(dense(adata.X), logged(values[rows]), rtol=1e-5)
    np.testing.assert_array_equal(dense(adata.layers["counts"]), values[rows])
    np.testing.assert_array_equal(adata.obsm["spatial"], values[rows, -2:])
    with pytest.raises(sd.InputError, match="already logged"):
        sd.pp.log1p(adata)
    with pytest.raises(sd.InputError, match="'0' is recorded as log, and The AnnData '1' as counts"):
        sd.read([parts[0], fresh])
    with pytest.raises(sd.InputError, match="would change the input"):
        sd.write(adata, path, overwrite=True)

"""An export holds the input's counts and the result's annotations, for readers other than ours."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support import FORMS, as_form, counts, dense, logged
from support.runs import typed_cells

import scdimred as sd
from scdimred.cli import main
from scdimred.files.cellxgene import COLUMNS
from scdimred.io.verification import verify
from scdimred.io.write import hdf5_sink, zarr_sink
from scdimred.matrix.source import CsrSource

SUFFIXES = (".h5ad", ".zarr")
IDS = [f"ENSG{number:011}" for number in range(120)]
KEPT_CELLS, KEPT_GENES = np.arange(400) != 7, np.arange(120) % 10 != 3
ENCODINGS_OF_0_10 = {"anndata", "raw", "dict", "dataframe", "array", "string-array", "rec-array", "string"}
ENCODINGS_OF_0_10 |= {"numeric-scalar", "categorical", "nullable-integer", "nullable-boolean", "csr_matrix"}


def plain(path):
    return ad.read_h5ad(path) if path.suffix == ".h5ad" else ad.read_zarr(path)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A default run, which drops one empty cell and twelve genes that only two cells have."""
    folder, cells = tmp_path_factory.mktemp("project"), typed_cells()
    values = cells.X.toarray()
    values[:, KEPT_GENES] += np.arange(400)[:, None] < 6
    values[:, ~KEPT_GENES] = 5 * (np.arange(400)[:, None] < 2)
    cells.X = sp.csr_matrix(values * KEPT_CELLS[:, None])
    cells.var["gene_ids"] = np.array([f"{each}.4" for each in IDS], object)
    cells.obs["age"] = pd.array([None, *range(399)], "Int64")
    cells.obs["ill"], cells.obs["site"] = np.arange(400) % 2 == 0, pd.Categorical(["γδ/T", None] * 200)
    cells.write_h5ad(folder / "in.h5ad")
    result = sd.run({"input": folder / "in.h5ad", "output": folder / "out"})
    assert result.shape == (399, 108)
    return folder


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_export_has_all_genes_and_the_results(project, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(zarr_sink, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(hdf5_sink, "PART_VALUES", 5000)
    path = tmp_path / f"a{suffix}"
    assert main(["export", str(project / "out"), str(path)]) == 0
    back, result, given = plain(path), sd.read(project / "out"), ad.read_h5ad(project / "in.h5ad")[KEPT_CELLS]
    values = given.X.toarray()
    assert list(back.var_names) == list(given.var_names) and list(back.var["gene_ids"]) == list(given.var["gene_ids"])
    np.testing.assert_array_equal(dense(back.layers["counts"]), values, strict=True)
    np.testing.assert_array_equal(dense(back.X)[:, KEPT_GENES], dense(result.X))
    totals = values[:, KEPT_GENES].sum(axis=1, keepdims=True)
    np.testing.assert_allclose(dense(back.X), np.log1p(values / totals * 1e4), rtol=1e-5)

    assert back.obs.astype(str).to_dict() == result.obs.astype(str).to_dict()
    for part in ("obsm", "obsp"):
        for name, each in getattr(result, part).items():
            np.testing.assert_array_equal(dense(getattr(back, part)[name]), dense(each))
    np.testing.assert_array_equal(back.varm["PCs"][KEPT_GENES], result.varm["PCs"])
    assert not back.varm["PCs"][~KEPT_GENES].any() and back.var["n_cells"].isna().tolist() == list(~KEPT_GENES)
    assert back.var["n_cells"].dropna().tolist() == result.var["n_cells"].tolist()
    assert back.uns["rank_genes_groups"]["names"].tolist() == result.uns["rank_genes_groups"]["names"].tolist()
    assert suffix == ".h5ad" or "intact" in str(verify(path))

    np.testing.assert_array_equal(dense(sd.read(path, layer="counts").X), values)
    with pytest.raises(sd.InputError, match="already logged"):
        sd.pp.log1p(sd.read(path))
    sd.tl.ingest(query := sd.read(project / "in.h5ad")[KEPT_CELLS].copy(), sd.read(path), obs="leiden")
    assert (query.obs["leiden"].to_numpy(str) == result.obs["leiden"].to_numpy(str)).mean() > 0.95


def test_the_input_is_read_once(tmp_path, monkeypatch):
    adata, rows = as_form(np.tile(counts(), (40, 1)), "csr file", tmp_path), []
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    blocks = CsrSource.blocks
    monkeypatch.setattr(
        CsrSource, "blocks", lambda self, some, dtype: rows.append(len(some)) or blocks(self, some, dtype)
    )
    sd.export(adata[:, 20:], tmp_path / "a.h5ad")
    assert adata.n_obs <= sum(rows) < 1.5 * adata.n_obs  # the rest are samples


@pytest.mark.parametrize("form", FORMS)
def test_scaled_subsets_in_any_order_give_logged_values(tmp_path, form):
    rng = np.random.default_rng(0)
    rows, genes = rng.permutation(300)[:250], 80 + rng.permutation(120)
    adata = as_form(counts(), form, tmp_path)
    adata.layers["counts"] = adata.X.copy()
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata, base=2)
    adata = adata[rows][:, genes].copy()
    sd.pp.scale(adata)
    adata.varm["table"], adata.varp["pairs"] = adata.var[["std"]], np.outer(genes, genes + 1)
    adata.varp["graph"] = sp.csr_matrix(adata.varp["pairs"])
    sd.export(adata, tmp_path / "a.h5ad")
    assert adata.n_vars == 120 and "scale" in adata.uns

    back = plain(tmp_path / "a.h5ad")
    columns = np.arange(200) if "file" in form else genes
    assert list(back.var_names) == list(map(str, columns)) and "scale" not in back.uns
    np.testing.assert_array_equal(dense(back.layers["counts"]), counts()[rows][:, columns])
    np.testing.assert_allclose(dense(back.X), logged(counts())[rows][:, columns] / np.log(2), atol=1e-4)
    assert back.uns["log1p"]["base"] == 2
    back = back[:, adata.var_names]
    np.testing.assert_array_equal(back.varm["table"]["std"], adata.var["std"])
    for name in ("pairs", "graph"):
        np.testing.assert_array_equal(dense(back.varp[name]), adata.varp["pairs"])


@pytest.mark.parametrize("steps", ["none", "normalized", "residuals", "counts in raw", "logged on disk"])
def test_x_is_logged_whatever_the_result_holds(tmp_path, steps):
    adata = as_form(counts(), "csr file", tmp_path)
    if steps == "normalized":
        sd.pp.normalize_total(adata, target_sum=1e4)
    elif steps == "residuals":
        sd.pp.normalize_pearson_residuals(adata)
    elif steps == "counts in raw":
        adata = ad.AnnData(logged(counts()), raw=ad.AnnData(sp.csr_matrix(counts().astype("i4"))))
    elif steps == "logged on disk":
        adata = as_form(logged(counts()), "csr file", tmp_path, layers={"counts": counts(), "other": counts()})
    adata.var["position"] = np.arange(200)
    sd.export(adata[:, :50:-1], tmp_path / "a.h5ad")
    back = plain(tmp_path / "a.h5ad")
    np.testing.assert_allclose(dense(back.X), logged(counts()), rtol=1e-5)
    np.testing.assert_array_equal(dense(back.layers["counts"]), counts())
    assert back.var["position"].dropna().tolist() == list(range(51, 200)) and "other" not in back.layers


def test_without_counts_x_is_exported_with_a_warning(tmp_path, caplog):
    adata = as_form(logged(counts()), "csr file", tmp_path)
    sd.export(adata[:, 100:], tmp_path / "a.h5ad")
    np.testing.assert_array_equal(dense(plain(tmp_path / "a.h5ad").X), logged(counts()))
    assert "No counts" in caplog.text and "counts" not in plain(tmp_path / "a.h5ad").layers
    assert "Add the counts" in sd.export(adata, tmp_path / "b.h5ad", cellxgene=True)[-1]


def test_dropped_genes_follow_the_users_names_and_antibodies_stay_out(tmp_path):
    var = pd.DataFrame({"gene_symbols": list("ABCDE"), "feature_types": ["Gene Expression"] * 5}, IDS[:5])
    var.loc[IDS[1], "feature_types"] = "Antibody Capture"
    adata = as_form(counts()[:, -5:], "csr file", tmp_path, var=var)[:, [0, 2, 4]].copy()
    adata.var_names = ["A", "C", "renamed"]
    sd.export(adata, tmp_path / "a.h5ad")
    back = plain(tmp_path / "a.h5ad")
    assert list(back.var_names) == ["A", "C", "D", "renamed"]
    np.testing.assert_array_equal(dense(back.layers["counts"]), counts()[:, [-5, -3, -2, -1]])


def test_large_counts_stay_exact(tmp_path):
    values = counts().astype("i4")
    values[299, 199] = 2**24 + 1
    sd.export(as_form(values, "csr file", tmp_path), tmp_path / "a.zarr")
    assert dense(plain(tmp_path / "a.zarr").layers["counts"]).tolist() == values.tolist()


def test_the_layout_for_cellxgene_and_what_it_still_needs(project, tmp_path):
    result = sd.read(project / "out")
    needs = sd.export(result, tmp_path / "a.h5ad", cellxgene=True)
    named = [re.search(r"(\w+) \w+\['(\w+)'", each).groups() for each in needs]
    added = [*COLUMNS, "organism_ontology_term_id", "title"]
    assert named == [*(("Add", name) for name in added), ("Rename", "cell_type")]

    result.obs = result.obs.rename(columns={"cell_type": "author_type"}).assign(**dict.fromkeys(COLUMNS, "unknown"))
    result.varm["table"] = result.var[["means"]]  # anndata opens no file whose tables name the genes differently
    result.uns |= {"title": "Cells", "organism_ontology_term_id": "NCBITaxon:9606"}
    assert sd.export(result, tmp_path / "a.h5ad", overwrite=True, cellxgene=True) == []
    back = plain(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(dense(back.raw.X), dense(plain(project / "in.h5ad").X)[KEPT_CELLS], strict=True)
    assert list(back.var_names) == list(back.raw.var_names) == IDS and back.var["gene_symbols"].iloc[3] == "gene3"
    assert not back.var["feature_is_filtered"].any() and "feature_is_filtered" not in back.raw.var
    assert back.obs["donor_id"].dtype == "category" and result.obs["donor_id"].dtype != "category"
    assert "counts" not in back.layers and back.obs["age"].dtype == back.var["n_cells"].dtype == float


def test_refusals_name_the_way_out(project, tmp_path, capsys):
    for path in (project / "in.h5ad", project / "out/result.zarr"):
        with pytest.raises(sd.InputError, match="would change the input"):
            sd.export(project / "out/result.zarr", path, overwrite=True)
    with pytest.raises(sd.InputError, match=r"End the name in \.h5ad"):
        sd.export(project / "out", tmp_path / "a.zarr", cellxgene=True)
    shutil.copy(project / "in.h5ad", tmp_path / "in.h5ad")
    sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "steps": ["log1p"]})
    moved = (tmp_path / "in.h5ad").rename(tmp_path / "moved.h5ad")
    words = ["export", str(tmp_path / "out"), str(tmp_path / "a.h5ad")]
    assert main(words) == 2 and "--input" in capsys.readouterr().err
    assert main([*words, "--input", str(moved)]) == 0 and plain(tmp_path / "a.h5ad").shape == (400, 120)


@pytest.mark.parametrize("how", ["export", "write"])
def test_an_h5ad_file_has_only_encodings_that_anndata_0_10_reads(project, tmp_path, how):
    result, found = sd.read(project / "out"), set()
    result.uns["mine"] = {"unset": None} if how == "export" else {}
    getattr(sd, how)(result, path := tmp_path / "a.h5ad")
    with h5py.File(path) as file:
        file.visititems(lambda _, node: found.add(node.attrs["encoding-type"]))
    assert found <= ENCODINGS_OF_0_10
    # To try the old versions themselves, list the interpreters of their environments in this variable.
    for python in filter(None, os.environ.get("OLD_ANNDATA_PYTHONS", "").split(os.pathsep)):
        code = "import anndata; anndata.read_h5ad('a.h5ad').write_h5ad('copy.h5ad')"
        subprocess.run([python, "-c", code], cwd=tmp_path, check=True)
        copy, back = plain(tmp_path / "copy.h5ad"), plain(path)
        assert copy.obs["leiden"].tolist() == result.obs["leiden"].tolist()
        np.testing.assert_array_equal(copy.obsm["X_umap"], dense(result.obsm["X_umap"]))
        np.testing.assert_array_equal(*(dense(each.layers.get("counts", each.X)) for each in (copy, back)))


R_CHECK = """
for (package in c("Seurat", "hdf5r")) if (!requireNamespace(package, quietly = TRUE)) quit(status = 77)
for (layout in list(c("a", "layers/counts"), c("b", "raw/X"))) {
  atlas <- read_export(paste0(layout[1], ".h5ad"), layout[2])
  save <- function(table, name) write.csv(table, paste0(layout[1], "-", name, ".csv"))
  for (name in c("counts", "data")) save(t(as.matrix(Seurat::GetAssayData(atlas[["RNA"]], name))), name)
  save(atlas[[]], "obs")
  save(Seurat::Embeddings(atlas, "umap"), "umap")
}
"""


def test_the_recipe_for_r_gives_the_same_counts_clusters_and_umap(project, tmp_path):
    if not shutil.which("Rscript"):
        pytest.skip("needs R")
    result, given = sd.read(project / "out"), plain(project / "in.h5ad")[KEPT_CELLS]
    sd.export(result, tmp_path / "a.h5ad")
    sd.export(result, tmp_path / "b.h5ad", cellxgene=True)
    recipe = re.search(r"```r\n(.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.S)[1]
    (tmp_path / "check.R").write_text(recipe + R_CHECK)
    utf8 = os.environ | {"LC_ALL": "C.UTF-8"}
    done = subprocess.run(["Rscript", "check.R"], cwd=tmp_path, env=utf8, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("needs the R packages Seurat and hdf5r")
    assert done.returncode == 0, done.stderr
    for layout, genes in (("a", given.var_names), ("b", IDS)):
        names = ("counts", "data", "obs", "umap")
        found, x, obs, umap = (pd.read_csv(tmp_path / f"{layout}-{name}.csv", index_col=0) for name in names)
        assert list(found.index) == list(result.obs_names) and list(found) == list(genes)
        np.testing.assert_array_equal(found, dense(given.X))
        np.testing.assert_allclose(x.loc[:, KEPT_GENES], dense(result.X), rtol=1e-6)
        np.testing.assert_allclose(umap, dense(result.obsm["X_umap"]), rtol=1e-6)
        assert obs["leiden"].astype(str).tolist() == result.obs["leiden"].tolist()
        for name in ("age", "ill", "site"):
            assert obs[name].dropna().to_dict() == result.obs[name].dropna().to_dict()


def test_an_export_onto_the_input_does_not_advise_overwriting(project):
    with pytest.raises(sd.InputError, match="would change the input"):
        sd.export(project / "out", project / "in.h5ad")

"""New cells on a finished reference, and zooming in on one."""

from importlib.metadata import version

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from support import dense, shared
from support.cell_types import typed_cells

import scdimred as sd


def fitted(adata, scale="in pca", subset=False):
    sd.pp.normalize_total(adata, exclude_highly_expressed=subset, max_fraction=0.035)
    sd.pp.log1p(adata, base=2 if subset else None)
    sd.pp.highly_variable_genes(adata, n_top_genes=300, subset=subset)
    if scale == "before":
        sd.pp.scale(adata, max_value=3)
    sd.pp.pca(adata, 10, **({"scale": True, "max_value": 3} if scale == "in pca" else {}))
    return adata


def accuracy(adata):
    return (adata.obs["type"].astype(str) == adata.obs["type_original"].astype(str)).mean()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The result.zarr of a default run over two batches, and its input."""
    folder = tmp_path_factory.mktemp("reference")
    ad.concat([typed_cells(400), typed_cells(400, 1, 0.4)], label="batch", merge="same").write_h5ad(folder / "in.h5ad")
    sd.run({"input": str(folder / "in.h5ad"), "output": str(folder / "out"), "batch": "batch"})
    return folder / "out" / "result.zarr", folder / "in.h5ad"


@pytest.mark.parametrize(("scale", "subset"), [("in pca", False), ("before", True), (None, False)])
def test_own_cells_get_their_pcs_back(scale, subset):
    reference, counts = fitted(typed_cells(400), scale, subset), typed_cells(400)
    counts = counts[:, np.random.default_rng(0).permutation(600)].copy()
    logged = counts.copy()
    sd.pp.normalize_total(logged, target_sum=1e4)
    sd.pp.log1p(logged)
    for adata in (counts, logged):
        before = dense(adata.X).copy()
        sd.tl.ingest(adata, reference)
        np.testing.assert_allclose(adata.obsm["X_pca"], reference.obsm["X_pca"], atol=1e-4)
        np.testing.assert_array_equal(dense(adata.X), before)


def test_a_result_without_its_counts_is_a_model(run):
    result, source = run
    adata = typed_cells(300, 2, 0.4)[:, 30:].copy()
    adata.var_names = adata.var.pop("gene_ids").to_numpy()
    hidden = source.rename(source.with_suffix(".away"))
    try:
        sd.tl.ingest(adata, result, obs="type")
    finally:
        hidden.rename(source)
    assert accuracy(adata) > 0.99 and adata.obs["type_confidence"].mean() > 0.95
    reference = sd.read(result)
    for key in ("X_umap", "X_pca_harmony"):
        centers = np.array([dense(reference.obsm[key])[reference.obs["type"] == name].mean(axis=0) for name in "abcd"])
        nearest = np.linalg.norm(adata.obsm[key][:, None] - centers, axis=2).argmin(axis=1)
        assert (nearest == adata.obs["type_original"].cat.codes).mean() > 0.99

    def gap(key):
        return np.linalg.norm(adata.obsm[key].mean(axis=0) - dense(reference.obsm[key]).mean(axis=0))

    assert gap("X_pca_harmony") < gap("X_pca")


@pytest.mark.parametrize(("types", "batch_effect"), [("abcd", 0), ("abcd", 0.3), ("d", 0)])
def test_a_type_that_the_reference_lacks_is_unassigned(types, batch_effect):
    cells, adata = typed_cells(800), typed_cells(400, 1, batch_effect)
    adata = adata[adata.obs["type"].isin(list(types))].copy()
    sd.tl.ingest(adata, fitted(cells[cells.obs["type"] != "d"].copy()), obs="type")
    expected = adata.obs["type_original"].astype(str).replace("d", "unassigned")
    assert (adata.obs["type"].astype(str) == expected).mean() > 0.97


def test_one_cell_can_be_ingested():
    assert accuracy(sd.tl.ingest(typed_cells(1, 1), fitted(typed_cells(300)), obs="type", inplace=False)) == 1


def test_unfit_references_and_genes_are_refused():
    reference = fitted(typed_cells(300))
    with pytest.raises(sd.InputError, match=r"\d+ of the 300 genes .*too few"):
        sd.tl.ingest(typed_cells(50)[:, :60].copy(), reference)
    with pytest.raises(sd.InputError, match=r"sd\.pp\.pca"):
        sd.tl.ingest(typed_cells(50), typed_cells(50))
    with pytest.raises(sd.InputError, match="dropped or renamed"):
        sd.tl.ingest(typed_cells(50), reference[:, 100:])
    with pytest.raises(sd.InputError, match="no obsm"):
        sd.tl.ingest(typed_cells(50), reference, embedding_method="umap")


def test_zooming_in_equals_a_fresh_start(run):
    result, source = sd.read(run[0]), ad.read_h5ad(run[1])
    zoomed = result[result.obs["leiden"].isin(["0", "1"])]
    sd.pp.restore_counts(zoomed)
    assert not {*zoomed.obsm, *zoomed.obsp, *zoomed.varm} and "highly_variable" not in zoomed.var
    assert not {"log1p", "pca", "neighbors", "rank_genes_groups"} & set(zoomed.uns) and "leiden" in zoomed.obs
    assert "X_pca" in result.obsm and "log1p" in result.uns
    fresh = source[zoomed.obs_names, zoomed.var_names].copy()
    np.testing.assert_array_equal(dense(zoomed.X), dense(fresh.X))
    np.testing.assert_allclose(fitted(zoomed).obsm["X_pca"], fitted(fresh).obsm["X_pca"], atol=1e-3)


def by_scanpy(adata, steps, target=1e4):
    """Run the named steps of scanpy's usual recipe."""
    adata, steps = adata.copy(), steps.split()
    if "depths" in steps:
        adata.obs["total_counts"] = adata.X.sum(axis=1).A1
    sc.pp.normalize_total(adata, target_sum=target, exclude_highly_expressed="exclude" in steps, max_fraction=0.025)
    sc.pp.log1p(adata, base=2 if "base2" in steps else None)
    sc.pp.highly_variable_genes(adata, n_top_genes=adata.n_vars // 2 if adata.n_vars < 2000 else 1000)
    if "raw" in steps:
        adata.raw = adata.copy()
    if "cut" in steps:
        adata = adata[:, adata.var["highly_variable"]].copy()
    logged = adata.X.copy()
    if "regress" in steps:
        sd.pp.regress_out(adata, "type")
        adata.uns = {"log1p": adata.uns["log1p"]}
    if "scale" in steps:
        sc.pp.scale(adata, max_value=10 if "restore" in steps else 6, zero_center="uncentred" not in steps)
    if "pca" in steps:
        sc.pp.pca(adata, 10, svd_solver="arpack")
    if "restore" in steps:
        adata.X = logged
        adata.var = adata.var.drop(columns=["mean", "std"])
    return adata


@pytest.mark.parametrize(
    "steps",
    ["", "base2", "cut", "raw cut scale", "depths cut scale", "cut scale", "scale restore", "raw scale uncentred"],
)
def test_a_reference_from_scanpy_gives_its_own_cells_their_pcs_back(steps, tmp_path):
    adata = typed_cells(300)
    kept = slice(0 if "restore" in steps else 20, None)  # a scaling that is not in var needs all the cells
    reference = by_scanpy(adata, f"{steps} pca", None if "cut" in steps else 1e4)[kept].copy()
    reference.write_h5ad(tmp_path / "whole.h5ad")
    sd.write(sd.get.reference(reference, "type"), tmp_path / "small.h5ad")
    for given in (reference, tmp_path / "whole.h5ad", tmp_path / "small.h5ad"):
        sd.tl.ingest(adata, given)
        np.testing.assert_allclose(adata.obsm["X_pca"][kept], reference.obsm["X_pca"], atol=2e-3)
    assert "model" not in reference.uns["pca"] and "normalize_total" not in reference.uns


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("raw cut regress scale", "cannot be reproduced.*off by"),
        ("cut regress scale", "cannot be reproduced.*no logged values"),
        ("exclude", "does not record how it was normalised"),
        ("depths exclude cut", "does not record how it was normalised"),
    ],
)
def test_a_recipe_that_cannot_be_repeated_is_refused(steps, message):
    with pytest.raises(sd.InputError, match=message):
        sd.tl.ingest(typed_cells(50), by_scanpy(typed_cells(300), f"{steps} pca"))


def test_new_cells_are_placed_where_scanpy_found_its_neighbours():
    reference, adata = by_scanpy(typed_cells(300), "pca"), typed_cells(100, 1)
    reference.obsm["X_pca_harmony"] = reference.obsm["X_pca"] * 0.99
    reference.uns["neighbors"] = {"params": {"use_rep": "X_pca_harmony"}}
    sd.tl.ingest(adata, reference, obs="type")
    assert adata.uns["ingest"]["space"] == "X_pca_harmony" and accuracy(adata) > 0.97


def test_our_pca_of_cells_that_scanpy_logged_and_cut_takes_counts():
    reference, adata = by_scanpy(typed_cells(300), "raw cut"), typed_cells(300)
    sd.pp.pca(reference, 10, scale=True, max_value=10)
    sd.tl.ingest(adata, reference)
    np.testing.assert_allclose(adata.obsm["X_pca"], reference.obsm["X_pca"], atol=2e-3)


def test_pcs_that_were_changed_are_refused():
    reference = by_scanpy(typed_cells(300), "pca")
    for changed in (reference[:, 100:], ad.AnnData(obsm=dict(reference.obsm), varm=dict(reference.varm))):
        with pytest.raises(sd.InputError, match="cannot be reproduced"):
            sd.tl.ingest(typed_cells(50), changed)


def test_real_cells_get_the_pcs_that_scanpys_ingest_gives():
    cells = ad.read_h5ad(shared("labelled/pbmc3k.h5ad"))[::3].copy()
    cells.X = cells.X.astype("f4")
    reference, adata = by_scanpy(cells[::2], "raw cut scale pca"), cells[1::2].copy()
    theirs = by_scanpy(adata, "")[:, reference.var_names].copy()
    theirs.X = np.clip((theirs.X.toarray() - reference.var["mean"].values) / reference.var["std"].values, -6, 6)
    ingest = sc.tl.Ingest.__new__(sc.tl.Ingest)  # without its search for neighbours, which takes long to compile
    ingest._init_pca(reference)
    ingest._adata_ref, ingest._adata_new = reference, theirs
    sd.tl.ingest(adata, reference, obs="cell_type")
    gaps = adata.obsm["X_pca"] - ingest._pca()
    shift = gaps.mean(axis=0) if version("scanpy").startswith("1.11") else 0  # it centres the new cells on themselves
    np.testing.assert_allclose(gaps - shift, 0, atol=1e-3)
    assert (adata.obs["cell_type"].astype(str) == adata.obs["cell_type_original"].astype(str)).mean() > 0.7


@pytest.mark.parametrize("target", [1e4, 500])
@pytest.mark.parametrize("steps", ["", "depths", "base2", "raw scale", "ours", "layer"])
def test_cells_that_were_logged_and_then_cut_are_not_totalled_again(steps, target):
    reference, adata = typed_cells(300), typed_cells(300)
    for each, total in ((reference, 1e4), (adata, target))[: 1 + (steps == "ours")]:
        sd.pp.normalize_total(each, target_sum=total)
        sd.pp.log1p(each)
    sd.pp.highly_variable_genes(reference, n_top_genes=200)
    sd.pp.pca(reference, 10, scale=True)
    if steps == "layer":
        adata.layers["counts"] = adata.X.copy()
    adata = (adata if steps == "ours" else by_scanpy(adata, steps, target))[:, reference.var["highly_variable"]].copy()
    sd.tl.ingest(adata, reference)
    np.testing.assert_allclose(adata.obsm["X_pca"], reference.obsm["X_pca"], atol=2e-3)


def test_cut_cells_of_an_unknown_total_get_a_warning_or_a_refusal(caplog):
    reference = fitted(typed_cells(300))
    target, genes = reference.uns["normalize_total"]["target_sum"], np.flatnonzero(reference.var["highly_variable"])
    few = by_scanpy(typed_cells(300)[:4], "", target)[:, genes].copy()  # too few to tell their total
    sd.tl.ingest(few, reference)
    np.testing.assert_allclose(few.obsm["X_pca"], reference.obsm["X_pca"][:4], atol=2e-3)
    assert "their total is unknown" in caplog.text
    with pytest.raises(sd.InputError, match="cut to 250 genes"):
        sd.tl.ingest(by_scanpy(typed_cells(4), "", 1e6)[:, genes[:250]].copy(), reference)


def test_a_shared_reference_holds_little_and_maps_as_the_result_does(run, tmp_path, caplog):
    result, source = run
    sd.write(sd.get.reference(sd.read(result), "type"), path := tmp_path / "reference.h5ad")
    small = ad.read_h5ad(path)
    assert small.X is None and not small.layers and not small.obsp and list(small.obs) == ["type"]
    assert set(small.uns) == {"pca", "normalize_total", "harmony"}
    assert not any(text.encode() in path.read_bytes() for text in (source.name, "1-399"))
    hidden = source.rename(source.with_suffix(".away"))
    try:
        first, second = (sd.tl.ingest(typed_cells(100, 2), each, obs="type", inplace=False) for each in (path, result))
    finally:
        hidden.rename(source)
    assert first.obs.equals(second.obs) and "opens without" not in caplog.text
    for key in ("X_pca", "X_pca_harmony", "X_umap"):
        np.testing.assert_array_equal(first.obsm[key], second.obsm[key])

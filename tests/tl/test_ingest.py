"""New cells on a finished reference, and zooming in on one."""

import anndata as ad
import numpy as np
import pytest
from support import dense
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
    with pytest.raises(sd.InputError, match=r"only \d+ of the 300 genes"):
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

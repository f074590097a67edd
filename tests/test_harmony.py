"""Harmony and batch mixing, on embeddings with planted batch effects."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import dense, shared

import scdimred as sd
from scdimred.integration.harmony import _Design
from scdimred.stats.moments import Groups


def shifted(n=3000, n_dims=10, **levels):
    """Five types, moved by a shift for each level of each column. `obsm["truth"]` lacks the shifts."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({key: rng.integers(count, size=n) for key, count in (levels | {"type": 5}).items()})
    truth = 4 * rng.normal(size=(5, n_dims))[obs["type"]] + rng.normal(size=(n, n_dims))
    moved = truth + sum(rng.normal(size=(count, n_dims))[obs[key]] for key, count in levels.items())
    return ad.AnnData(obs=obs.set_axis(obs.index.astype(str)), obsm={"X_pca": moved.astype("f4"), "truth": truth})


def error(adata, key):
    return (dense(adata.obsm[key]) - adata.obsm["truth"]).var(axis=0).sum()


@pytest.mark.parametrize("levels", [{"donor": 3}, {"site": 2, "donor": 6}])
def test_planted_shifts_go_and_types_stay(levels):
    adata = shifted(**levels)
    before = adata.obsm["X_pca"].copy()
    sd.pp.harmony_integrate(adata, list(levels))
    np.testing.assert_array_equal(adata.obsm["X_pca"], before)
    assert error(adata, "X_pca_harmony") < 0.1 * error(adata, "X_pca")
    assert sd.metrics.batch_mixing(before, adata.obs["donor"]) < 0.6
    assert sd.metrics.batch_mixing(adata.obsm["X_pca_harmony"], adata.obs["donor"]) > 0.95


def test_regression_equals_dense_ridge():
    rng = np.random.default_rng(0)
    design = _Design([Groups(rng.integers(count, size=500), count) for count in (3, 7, 2)])
    sizes, means = rng.random((design.batches.count, 2)), rng.normal(size=(design.batches.count, 2, 4))
    ridge = 0.1 + rng.random((12, 2))
    centers, shifts = design.regress(sizes, sizes[..., None] * means, ridge)
    x = np.c_[np.ones(len(sizes)), design.indicator.toarray()]
    for k in range(2):
        weighted = x.T * sizes[:, k]
        fitted = np.linalg.solve(weighted @ x + np.diag(np.r_[0, ridge[:, k]]), weighted @ means[:, k])
        np.testing.assert_allclose(centers[k], fitted[0], atol=1e-6)
        np.testing.assert_allclose(shifts[:, k], x[:, 1:] @ fitted[1:], atol=1e-6)


def test_same_bits_on_disk_and_at_any_worker_count():
    adata = shifted(40_000, 20, donor=4)
    options = {"nclust": 20, "max_iter_harmony": 2}
    with sd.settings.override(workers=2):
        sd.pp.harmony_integrate(adata, "donor", adjusted_basis="in memory", **options)
    with sd.settings.override(workers=1, memory="312MB"):
        sd.pp.harmony_integrate(adata, "donor", **options)
    assert not isinstance(adata.obsm["X_pca_harmony"], np.ndarray)
    np.testing.assert_array_equal(dense(adata.obsm["X_pca_harmony"]), adata.obsm["in memory"])


def test_thousands_of_batches():
    adata = shifted(40_000, donor=2000)
    sd.pp.harmony_integrate(adata, "donor", nclust=5)
    assert error(adata, "X_pca_harmony") < 0.4 * error(adata, "X_pca")


def test_one_batch_changes_nothing():
    adata = shifted(200, donor=1)
    sd.pp.harmony_integrate(adata, "donor")
    np.testing.assert_allclose(adata.obsm["X_pca_harmony"], adata.obsm["X_pca"], atol=1e-4)


def test_stimulated_and_control_cells_mix():
    adata = sd.read(shared("labelled/kang_ifnb.h5ad"))
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.highly_variable_genes(adata, n_top_genes=2000, batch_key="batch")
    sd.pp.pca(adata, scale=True, max_value=10)
    sd.pp.harmony_integrate(adata, "batch")
    assert sd.metrics.batch_mixing(adata.obsm["X_pca_harmony"], adata.obs["batch"]) > 0.84  # harmonypy 2.1: 0.86


def test_bad_batches_and_embeddings_are_refused():
    adata = shifted(200, donor=2)
    adata.obs["gappy"], adata.obs["barcode"] = ["a", None] * 100, adata.obs_names
    for key, message in {"gappy": "missing for 100 cells", "barcode": "200 values", "donr": "'donor'"}.items():
        with pytest.raises(sd.InputError, match=message):
            sd.pp.harmony_integrate(adata, key)
    adata.obsm["X_pca"][7, 0] = np.nan
    with pytest.raises(sd.InputError, match="Row 7"):
        sd.pp.harmony_integrate(adata, "donor")


def test_mixing_runs_from_apart_to_chance():
    rng = np.random.default_rng(0)
    points, batches = rng.normal(size=(4000, 5)), rng.choice(3, 4000, p=[0.7, 0.2, 0.1])
    assert sd.metrics.batch_mixing(points, batches, n_cells=2000) == pytest.approx(1, abs=0.03)
    assert sd.metrics.batch_mixing(points + 100 * batches[:, None], batches) == 0
    assert np.isnan(sd.metrics.batch_mixing(points, np.zeros(4000, int)))

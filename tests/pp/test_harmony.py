"""Harmony and batch mixing, on embeddings with planted batch effects."""

import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import dense, shared

import scdimred as sd
from scdimred.integration.harmony import _Design
from scdimred.metrics.mixing import mixing_by_cluster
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
    adata = shifted(120_000, 20, donor=4)
    del adata.obsm["truth"]
    options = {"nclust": 20, "max_iter_harmony": 2}
    with sd.settings.override(workers=2):
        sd.pp.harmony_integrate(adata, "donor", **options)
    in_memory = adata.obsm.pop("X_pca_harmony")
    with sd.settings.override(workers=1, memory="336MB"):
        sd.pp.harmony_integrate(adata, "donor", **options)
    assert isinstance(in_memory, np.ndarray) and not isinstance(adata.obsm["X_pca_harmony"], np.ndarray)
    np.testing.assert_array_equal(dense(adata.obsm["X_pca_harmony"]), in_memory)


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


def test_mixing_by_cluster_tells_mixed_clusters_from_those_of_one_batch():
    rng, clusters = np.random.default_rng(0), np.repeat([0, 1, 2], [1500, 495, 5])
    batches = np.where(clusters == 0, rng.integers(2, size=2000), 0)
    points = rng.normal(size=(2000, 5)) + 50 * clusters[:, None]
    found = mixing_by_cluster(points, batches, {"key": pd.Categorical(clusters)})["key"]
    assert found["0"] == pytest.approx(1, abs=0.03) and found["1"] == 0 and np.isnan(found["2"])


def two_studies(effect, own_type=False):
    """Counts of five types in a large and a small study. With `own_type`, only the small one has the last type."""
    rng, small = np.random.default_rng(0), np.arange(2000) % 5 == 0
    types = np.where(small | (not own_type), rng.integers(5, size=2000), rng.integers(4, size=2000))
    rates = np.exp(rng.normal(0, 0.7, 800) + rng.normal(0, effect, (2, 800)))[small.astype(int)]
    rates[:, :100] *= np.where(np.arange(100) // 20 == types[:, None], 4, 0.02)
    obs = pd.DataFrame({"type": types, "study": small}, np.arange(2000).astype(str)).astype(str).astype("category")
    return ad.AnnData(rng.poisson(rates).astype("f4"), obs)


def embedded(adata):
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.pca(adata, 30, scale=True, max_value=10)
    return adata


def mixing_within_types(adata, types, batch):
    groups = adata.obs.groupby(types, observed=True).indices.values()
    embedding, batches = adata.obsm["X_pca_harmony"], adata.obs[batch].to_numpy()
    return np.nanmean([sd.metrics.batch_mixing(embedding[cells], batches[cells]) for cells in groups])


@pytest.mark.parametrize(("effect", "raised"), [(0.1, False), (0.6, True)])
def test_auto_corrects_more_strongly_only_where_batches_stay_apart(effect, raised):
    adata = embedded(two_studies(effect))
    sd.pp.harmony_integrate(adata, "study")
    assert (mixing_within_types(adata, "type", "study") < 0.5) == raised
    sd.pp.harmony_integrate(adata, "study", theta="auto")
    assert mixing_within_types(adata, "type", "study") > 0.9
    assert adata.uns["harmony"]["aligned"] == raised


def test_a_run_keeps_and_reports_the_type_of_one_batch(tmp_path):
    two_studies(0.6, own_type=True).write_h5ad(tmp_path / "in.h5ad")
    result = sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "batch": "study", "labels": "type"})
    assert sd.metrics.adjusted_rand_index(result.obs["type"], result.obs["leiden"]) > 0.99
    own = result.obs["type"] == "4"
    assert result.uns["harmony"]["n_own_cells"] == own.sum()
    metrics, cluster = json.loads((tmp_path / "out/metrics.json").read_text()), result.obs["leiden"][own].iloc[0]
    assert [name for name, value in metrics["cluster_mixing"]["leiden"].items() if value < 0.8] == [cluster]
    assert any(f"hardly mix across study: {cluster}." in notice for notice in metrics["notices"])
    assert list(metrics["clusterings"]) == ["leiden", "leiden_coarse", "leiden_fine"]
    assert all("adjusted_rand_index" in scores for scores in metrics["clusterings"].values())


def test_auto_says_when_it_has_failed(caplog):
    adata = shifted(1000, donor=1)
    adata.obs["donor"] = adata.obs["type"]
    adata.obsm["X_pca"] += 50 * np.eye(10, dtype="f4")[adata.obs["type"]]
    sd.pp.harmony_integrate(adata, "donor", theta="auto")
    assert "still lie apart" in caplog.text and adata.uns["harmony"]["params"]["theta"][0] == 2


@pytest.mark.parametrize("own_type", [None, "delta", "gamma"])
def test_two_pancreas_studies_mix_and_keep_a_type_that_one_lacks(own_type):
    names = "baron_human_2000genes", "segerstolpe_2000genes"
    baron, segerstolpe = (ad.read_h5ad(shared(f"labelled/{name}.h5ad")) for name in names)
    adata = ad.concat([baron[baron.obs["cell_type"] != own_type], segerstolpe], label="study", index_unique="-")
    sd.pp.harmony_integrate(embedded(adata), "study", theta="auto")
    assert mixing_within_types(adata, "cell_type", "study") > 0.8
    sd.pp.neighbors(adata, use_rep="X_pca_harmony")
    sd.tl.leiden(adata, "auto")
    counts = pd.crosstab(adata.obs["cell_type"], adata.obs["leiden"])
    found = counts.loc[own_type or "beta"]
    assert (2 * found / (found.sum() + counts.sum())).max() > 0.7


def test_own_types_are_kept_on_disk_and_beyond_the_sample():
    adata = shifted(40_000, 20, donor=2)
    adata.obs["donor"] *= adata.obs["type"] != 4
    options = {"theta": "auto", "nclust": 20, "max_iter_harmony": 2}
    with sd.settings.override(workers=2):
        sd.pp.harmony_integrate(adata, "donor", adjusted_basis="in memory", **options)
    assert adata.uns["harmony"]["n_own_cells"] == pytest.approx((adata.obs["type"] == 4).sum(), rel=0.01)
    with sd.settings.override(workers=1, memory="345MB"):
        sd.pp.harmony_integrate(adata, "donor", **options)
    np.testing.assert_array_equal(dense(adata.obsm["X_pca_harmony"]), adata.obsm["in memory"])

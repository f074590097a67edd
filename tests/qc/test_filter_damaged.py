"""Dropping dying cells, and keeping healthy types that have one of their marks."""

import anndata as ad
import numpy as np
import pytest
from support import FORMS, as_form, shared
from support.droplets import TYPES, cells, dying, kept, with_share

import scdimred as sd


def filtered(*parts):
    sd.pp.filter_damaged(adata := ad.concat(parts))
    return kept(adata)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("metrics_first", [False, True])
def test_dying_cells_go(form, metrics_first, tmp_path):
    both = ad.concat([cells(), dying()])
    adata = as_form(both.X.toarray(), form, tmp_path, obs=both.obs, var=both.var)
    if metrics_first:
        sd.pp.calculate_qc_metrics(adata, inplace=True)
    sd.pp.filter_damaged(adata)
    record = adata.uns["filter_damaged"]["samples"].iloc[0]
    assert kept(adata) == {"cell": 300} and (record["cells"], record["damaged"]) == (330, 30)
    assert record["median_counts"] == np.median(both.X.sum(axis=1).A1)


@pytest.mark.parametrize("n_dying", [0, 60])
@pytest.mark.parametrize(("share", "other_counts"), [(0.35, 3000), (0.55, 3000), (0.3, 2100), (0.03, 300)])
def test_a_type_that_is_rich_in_mitochondria_or_poor_in_rna_stays(share, other_counts, n_dying):
    unusual = cells(150, other_counts / (1 - share), "unusual", with_share(share, TYPES[0]), seed=1)
    found = filtered(cells(600), unusual, dying(n_dying))
    assert found["cell"] == 600 and found["unusual"] >= 145 and found.get("dying", 0) <= 3


def test_the_limit_follows_the_tissue():
    rich, poor = cells(profiles=with_share(0.45)), cells(60, 600, "poor", with_share(0.45), seed=1)
    assert filtered(rich, poor, cells(30, 3000, "dying", with_share(0.85))) == {"cell": 300, "poor": 60}


def test_a_sample_with_many_dying_cells_is_still_cleaned():
    assert filtered(cells(), dying(200)).get("dying", 0) <= 4


def test_tiny_and_bulk_samples_are_left_alone():
    assert filtered(cells(30), dying(5)) == {"cell": 30, "dying": 5}
    assert filtered(cells(90, 2e7), cells(10, 1e7, "heart", with_share(0.6))) == {"cell": 90, "heart": 10}


def test_missing_mitochondrial_genes_are_reported(caplog):
    sd.pp.filter_damaged(adata := ad.concat([cells(), dying()])[:, 5:].copy())
    assert adata.n_obs == 330 and "No mitochondrial gene" in caplog.text
    assert not adata.uns["filter_damaged"]["mitochondrial"]


def test_marked_genes_are_used_and_incomplete_metrics_are_not():
    adata = ad.concat([cells(), dying()])
    adata.var_names, adata.var["mt"] = [f"x{number}" for number in range(600)], np.arange(600) < 5
    adata.obs = adata.obs.assign(total_counts=np.nan, n_genes_by_counts=1, total_counts_mt=1)
    sd.pp.filter_damaged(adata)
    assert kept(adata) == {"cell": 300}


def test_samples_have_their_own_limits_and_bad_ones_are_named(caplog):
    samples = {f"good{seed}": cells(100, seed=seed) for seed in range(4)}
    samples |= {"shallow": cells(100, 700, seed=5), "stressed": cells(100, 2000, profiles=with_share(0.4), seed=6)}
    sd.pp.filter_damaged(adata := ad.concat(samples, label="run"), "run")
    outliers = adata.uns["filter_damaged"]["samples"].set_index("sample")["outlier"]
    assert outliers[outliers != ""].to_dict() == {"shallow": "few counts", "stressed": "high mitochondrial share"}
    assert adata.n_obs == 600 and "shallow (few counts)" in caplog.text


@pytest.mark.parametrize("name", ["shalek_dendritic_2000genes", "hashed_cell_lines"])
def test_real_types_stay(name):
    types = (adata := sd.read(shared(f"studies/{name}.h5ad"))).obs["cell_type"].value_counts()
    sd.pp.filter_damaged(adata)
    assert adata.n_obs >= 0.95 * types.sum() and (adata.obs["cell_type"].value_counts() / types).min() >= 0.85


def test_metrics_of_logged_values_are_not_taken_for_counts():
    adata = ad.concat([cells(), dying()])
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    mitochondrial = adata.var_names.str.upper().str.startswith("MT-")
    adata.obs["total_counts"], adata.obs["n_genes_by_counts"] = adata.X.sum(axis=1).A1, adata.X.getnnz(axis=1)
    adata.obs["total_counts_mt"] = adata.X[:, mitochondrial].sum(axis=1).A1
    sd.pp.filter_damaged(adata)
    assert mitochondrial.any() and kept(adata) == {"cell": 300}

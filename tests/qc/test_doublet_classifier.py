"""The doublet classifier and its parts."""

import anndata as ad
import numpy as np
import pytest
from scipy.stats import binom, norm
from sklearn.metrics import average_precision_score
from support import as_form, shared
from support.droplets import AMBIENT, TYPES, barcodes, cells

import scdimred as sd
from scdimred.qc import doublet_classifier, network


@pytest.fixture(scope="module")
def sample():
    mixed = (TYPES + np.roll(TYPES, 1, axis=0)) / 2
    return ad.concat([cells(500), cells(30, 4500, "doublet", mixed), barcodes("empty", AMBIENT, [0, 2])])


@pytest.fixture(scope="module")
def scored(sample):
    with sd.settings.override(workers=1):
        sd.pp.doublets(adata := sample.copy(), expected_rate=0.06)
    return adata


def test_doublets_are_called(scored):
    calls = scored.obs.groupby("kind")["predicted_doublet"].sum()
    assert calls["doublet"] >= 26 and calls["cell"] <= 10
    assert scored.obs["doublet_score"].isna().tolist() == (scored.obs["kind"] == "empty").tolist()
    assert scored.uns["doublets"]["samples"][["cells", "doublets"]].values.tolist() == [[530, calls.sum()]]


@pytest.mark.parametrize("form", ["dense", "csr file"])
def test_every_form_gives_the_same_scores(sample, scored, form, tmp_path):
    sd.pp.doublets(adata := as_form(sample.X.toarray(), form, tmp_path))
    np.testing.assert_allclose(adata.obs["doublet_score"], scored.obs["doublet_score"], atol=1e-5)


def test_each_sample_is_scored_alone_from_its_counts(sample, scored, caplog):
    joined = ad.concat({"x": cells(530, seed=1), "y": sample, "tiny": cells(12, seed=2)}, label="run")
    adata = joined[np.argsort(joined.obs.groupby("run", observed=True).cumcount().values, kind="stable")].copy()
    adata.layers["counts"] = adata.X.copy()
    sd.pp.normalize_total(adata)
    sd.pp.doublets(adata, "run")
    scores = adata.obs.groupby("run", observed=True)["doublet_score"]
    np.testing.assert_allclose(scores.get_group("y"), scored.obs["doublet_score"], atol=1e-5)
    assert scores.get_group("tiny").isna().all() and "run tiny" in caplog.text
    assert adata.uns["doublets"]["samples"]["expected_rate"].tolist() == pytest.approx([0.008 * 0.53] * 2)


def test_cells_beyond_those_trained_on_are_scored(sample, monkeypatch):
    monkeypatch.setattr(doublet_classifier, "TRAINING_CELLS", 400)
    sd.pp.doublets(adata := sample[:-2].copy())
    assert average_precision_score(adata.obs["kind"] == "doublet", adata.obs["doublet_score"]) > 0.85


@pytest.mark.parametrize(("profiles", "rate", "most"), [(TYPES, 0.2, 0.02), (AMBIENT, None, 0.08)])
def test_few_singlets_are_called_where_there_are_no_doublets(profiles, rate, most):
    sd.pp.doublets(adata := cells(600, profiles=profiles), expected_rate=rate)
    assert adata.obs["predicted_doublet"].mean() <= most


def test_real_doublets_are_ranked_as_well_as_by_scdblfinder():
    sd.pp.doublets(adata := sd.read(shared("studies/hashed_cell_lines.h5ad")))
    assert average_precision_score(adata.obs["cell_type"] == "Doublet", adata.obs["doublet_score"]) >= 0.40


def test_bad_input_is_refused(sample):
    logged = ad.AnnData(sample.X.log1p())
    for adata, rate, words in (
        (logged, None, "counts"),
        (cells(20), None, "30 or more cells"),
        (sample.copy(), 5, "between 0 and 1"),
    ):
        with pytest.raises(sd.InputError, match=words):
            sd.pp.doublets(adata, expected_rate=rate)


def test_thinning_is_binomial():
    rng, counts = np.random.default_rng(0), np.array([[0, 1, 4, 300], [0, 0, 3, 200]], np.float32)
    heads = np.r_[0, np.cumsum(rng.random(doublet_classifier.TOSSES) < 0.7)]
    sums = doublet_classifier._thinned_sums(counts, np.tile([0, 1], (4000, 1)), heads, 0)
    np.testing.assert_allclose(sums.mean(axis=0), binom.mean(counts.sum(axis=0), 0.7), rtol=0.03)
    np.testing.assert_allclose(sums.var(axis=0), binom.var(counts.sum(axis=0), 0.7), rtol=0.2)


def test_the_network_learns_a_ratio_of_densities(monkeypatch):
    monkeypatch.setattr(network, "SET_ASIDE", 0)
    rng, at = np.random.default_rng(0), np.linspace(-1, 2, 7, dtype=np.float32)
    first, second = rng.standard_normal((2, 5000, 1), np.float32)
    found, spread = network.log_odds(network.train(first, second + 1, rng), at[:, None]), np.hypot(1, network.NOISE)
    np.testing.assert_allclose(found, norm.logpdf(at, 1, spread) - norm.logpdf(at, 0, spread), atol=0.15)

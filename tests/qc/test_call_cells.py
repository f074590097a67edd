"""Telling cells from empty droplets."""

import anndata as ad
import numpy as np
import pytest
from support import FORMS, as_form
from support.droplets import AMBIENT, N_GENES, TYPES, barcodes, cells, empties, kept, sizes

import scdimred as sd
from scdimred.adapter.records.summaries import top_markers
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.source import csr_source
from scdimred.qc.ambient import ambient_test, departures

DEPTHS = [(round(400 * np.exp(-(z**2) / 2)), 20 * np.exp(1.3 * z)) for z in np.arange(-1.5, 2.6, 0.25)]


@pytest.fixture(scope="module")
def raw():
    return ad.concat([empties(), cells(), cells(60, 250, "small", seed=1)])


def called(*parts, **arguments):
    sd.pp.call_cells(adata := ad.concat(parts), **arguments)
    return adata


@pytest.mark.parametrize("form", FORMS[:-1])
def test_cells_as_small_as_empty_droplets_are_found(raw, form, tmp_path):
    adata = as_form(raw.X.toarray(), form, tmp_path, obs=raw.obs.copy())
    sd.pp.call_cells(adata)
    assert kept(adata)["cell"] == 300 and kept(adata)["small"] >= 48 and kept(adata).get("empty", 0) <= 1
    record = adata.uns["call_cells"]["samples"].iloc[0]
    assert (record["barcodes"], record["cells"]) == (raw.n_obs, adata.n_obs) and record["cells_below_knee"] > 30
    assert record["ambient_share"] == pytest.approx(1 - raw[adata.obs_names].X.sum() / raw.X.sum(), rel=1e-4)
    assert record["ambient_counts"] == pytest.approx(120 * np.exp(0.3**2), rel=0.05)
    assert np.abs(adata.varm["ambient"][:, 0] - AMBIENT).sum() < 0.1


@pytest.mark.parametrize("doubled", [0, 0.05])
def test_p_values_of_empty_droplets_are_uniform_or_larger(doubled):
    """Also where some molecules are counted twice, which an ideal multinomial would take for cells."""
    rng = np.random.default_rng(0)
    counts = barcodes("empty", AMBIENT, rng.integers(60, 400, 8000)).X
    counts.data += rng.binomial(counts.data.astype(int), doubled)
    totals, matrix = counts.sum(axis=1).A1.astype(float), Matrix.of(csr_source("X", counts))
    parts = [matrix.partition(rows) for rows in matrix.partitions()]
    statistics = np.concatenate([departures(AMBIENT[None], each, np.zeros(each.shape[0]))[1] for each in parts])
    pvalues, excess = ambient_test(statistics, totals, AMBIENT, np.inf, totals <= 150)
    assert (excess > 0.5) == bool(doubled) and (pvalues < 0.01).mean() < 0.015 and (pvalues < 1e-4).sum() <= 3
    assert doubled or (pvalues < 0.3).mean() == pytest.approx(0.3, abs=0.05)


def test_cells_that_match_the_ambient_rna_are_kept_by_the_knee():
    assert kept(called(empties(), cells(profiles=AMBIENT))) == {"cell": 300}


def test_large_empty_droplets_are_not_taken_for_a_type():
    assert kept(called(empties(2000, 600), cells(median=8000))) == {"cell": 300}


def test_few_cells_among_many_large_droplets_are_found():
    assert kept(called(empties(40_000, 200, near_empty=0), cells(150))) == {"cell": 150}


def test_small_barcodes_that_cannot_be_judged_are_kept_with_a_warning(caplog):
    assert kept(called(cells(900, 330, "small", AMBIENT), cells(median=8000))) == {"small": 900, "cell": 300}
    assert "sample all have few counts, but too few" in caplog.text


def test_a_majority_of_small_cells_is_not_taken_for_empty_droplets():
    found = called(empties(median=15), cells(100, 20000), cells(600, 700, "small", TYPES[0], seed=1))
    assert kept(found) == {"small": 600, "cell": 100}


def test_a_matrix_without_its_smallest_barcodes_is_still_unfiltered():
    assert kept(called(empties(near_empty=0), cells())) == {"cell": 300}


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [cells()],
        lambda: [cells(5)],
        lambda: [cells(200, 40)],  # a panel
        lambda: [cells(n, median, seed=n) for n, median in DEPTHS],  # a panel with a wide range of depth
        lambda: [cells(150, 10**6), cells(50, 10**3, seed=1)],  # a plate
        lambda: [cells(100), cells(900, 90, seed=1)],  # mostly a shallow sample
        lambda: [cells(100, profiles=TYPES[1]), cells(900, 90, profiles=TYPES[0], seed=1)],  # mostly one small type
    ],
)
def test_filtered_matrices_are_untouched(parts):
    adata = called(*(parts := parts()))
    assert adata.n_obs == sum(part.n_obs for part in parts) and not adata.uns and not adata.varm


def test_lower_takes_a_sample_for_unfiltered():
    parts = empties(200, 30, near_empty=0), cells()
    assert kept(called(*parts)) == {"cell": 300, "empty": 200} and kept(called(*parts, lower=100)) == {"cell": 300}


def test_joined_samples_are_called_one_by_one(raw, tmp_path):
    samples = {"raw": raw, "filtered": cells(200, 90), "other": ad.concat([empties(profile=TYPES[0]), cells()])}
    for name, each in samples.items():
        each.write_h5ad(tmp_path / f"{name}.h5ad")
    sd.pp.call_cells(adata := sd.read({name: tmp_path / f"{name}.h5ad" for name in samples}))
    with sd.settings.override(workers=1):
        alone = called(raw)
    assert adata.obs["sample"].value_counts().to_dict() == {"raw": alone.n_obs, "filtered": 200, "other": 300}
    assert adata.uns["call_cells"]["samples"]["sample"].tolist() == ["raw", "other"]
    np.testing.assert_array_equal(adata.varm["ambient"][:, 0], alone.varm["ambient"][:, 0])


def test_markers_that_are_only_ambient_rna_are_flagged():
    """The soup of one sample is rich in a gene that no cell makes."""
    soup = 0.9 * AMBIENT + 0.1 * (np.arange(N_GENES) == 500)
    soaked = cells(profiles=0.96 * TYPES[0] + 0.04 * soup)
    samples = {"soaked": ad.concat([empties(profile=soup), soaked]), "clean": cells(profiles=TYPES[1], seed=1)}
    sd.pp.call_cells(adata := ad.concat(samples, label="run"), "run")
    adata.layers["counts"] = adata.X.copy()
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    sd.tl.rank_genes_groups(adata, "run", method="wilcoxon")
    markers = top_markers(adata, 31)
    assert markers.query("likely_ambient")[["group", "gene"]].values.tolist() == [["soaked", "g500"]]


def test_bad_input_is_refused_and_changes_nothing(raw):
    adata = raw.copy()
    for arguments, words in (({"fdr": 2}, "fdr"), ({"lower": 1e6}, "smaller lower"), ({"batch_key": "x"}, "no column")):
        with pytest.raises(sd.InputError, match=words):
            sd.pp.call_cells(adata, **arguments)
    assert adata.n_obs == raw.n_obs and not adata.uns
    adata.X = adata.X.log1p()
    with pytest.raises(sd.InputError, match="counts"):
        sd.pp.call_cells(adata)


def test_a_sample_without_counts_is_left_to_the_other_filters():
    assert called(barcodes("empty", AMBIENT, 0 * sizes(200, 1))).n_obs == 200

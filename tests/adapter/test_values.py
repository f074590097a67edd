"""What an array holds is known rightly whoever has changed it, and steps get the kind of values that they need."""

import json

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from support import as_form, counts, dense, logged, shared
from support.runs import metrics_in, typed_cells

import scdimred as sd
from scdimred.adapter.values.held import held_in
from scdimred.adapter.values.matrices import element_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:scanpy")

SMALL = np.array([[8, 1], [9, 3], [14, 2], [1, 7], [0, 6], [2, 12]], float)
FRACTIONAL = (counts() * np.random.default_rng(1).uniform(0.6, 1.4, (300, 200))).astype("f4")


@pytest.fixture(params=["csr", "dense", "csr file"])
def make(request, tmp_path):
    return lambda values, **annotations: as_form(values, request.param, tmp_path, **annotations)


@pytest.fixture(params=["lazy", "in memory"])
def opened(request):
    def read(*source, **arguments):
        adata = sd.read(*source, **arguments)
        return adata if request.param == "lazy" else adata.to_memory()

    return read


@pytest.fixture
def pbmc(opened):
    adata = opened(shared("labelled/pbmc3k.h5ad"))
    adata.layers["counts"] = adata.X.copy()
    return adata


def log_normalize(adata):
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    return adata


def kind_of(adata, **which):
    return held_in(element_of(adata, **which)).kind


def first_fold_change(adata, **options):
    sd.tl.rank_genes_groups(adata, "group", **options)
    return adata.uns["rank_genes_groups"]["logfoldchanges"]["a"][0]


def steps_taken(folder):
    return [step["name"] for step in metrics_in(folder)["provenance"]["steps"] if not step.get("skipped")]


@pytest.mark.parametrize(
    ("values", "kind", "base"),
    [
        (counts(), "counts", None),
        (np.expm1(logged(counts())), "normalized", None),
        (np.expm1(logged(counts())) / 1e4, "normalized", None),
        (logged(counts()), "log", np.e),
        (logged(counts()) / np.log(2), "log", 2),
        (np.log10(1 + counts()), "log", 10),
        (np.log1p(logged(counts())), "logged twice", None),
        (logged(counts()) - 1, "scaled", None),
        (logged(counts()) / logged(counts()).std(axis=0), "scaled", None),
        (counts() / 3, "unlogged", None),
        (FRACTIONAL, "unlogged", None),
        (np.r_[counts()[:200], logged(counts()[200:])], "mixed", None),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("genes", [slice(None), slice(None, None, 3)], ids=["all genes", "some genes"])
def test_values_with_no_record_are_known_by_their_traces(values, kind, base, genes):
    held = held_in(element_of(ad.AnnData(sp.csr_matrix(values[:, genes], dtype="f4"))))
    assert (held.kind, held.base) == (kind, base)


def test_scanpys_logarithm_after_our_normalisation(pbmc, tmp_path):
    sd.pp.normalize_total(pbmc, target_sum=1e4)
    sc.pp.log1p(pbmc)
    nk = next(name for name in pbmc.obs["cell_type"].cat.categories if "NK" in name)
    sd.tl.rank_genes_groups(pbmc, "cell_type", groups=[nk])
    changes = sc.get.rank_genes_groups_df(pbmc, nk).set_index("names")["logfoldchanges"]
    assert changes["GZMB"] == pytest.approx(7.78, abs=0.005)
    with pytest.raises(sd.InputError, match="already logged"):
        sd.pp.log1p(pbmc)
    sd.pp.highly_variable_genes(pbmc, n_top_genes=100)
    del pbmc.layers["counts"]
    sd.write(pbmc, tmp_path / "logged.h5ad")
    sd.run({"input": tmp_path / "logged.h5ad", "output": tmp_path / "out", "steps": [{"defaults": {"umap": False}}]})
    assert not {"normalize_total", "log1p"} & set(steps_taken(tmp_path / "out"))


@pytest.mark.parametrize("max_value", [None, 0.5])
def test_a_logged_layer_put_back_after_scaling(max_value, make):
    sd.pp.log1p(adata := make(SMALL, obs={"group": list("aaabbb")}))
    adata.layers["logged"] = adata.X.copy()
    sd.pp.scale(adata, max_value=max_value)
    assert first_fold_change(adata) == pytest.approx(3.621, abs=1e-3)
    adata.X = adata.layers["logged"].copy()
    assert first_fold_change(adata) == pytest.approx(3.621, abs=1e-3)


def test_gene_scores_of_a_logged_layer_put_back_after_scaling(make):
    adata = log_normalize(make(counts()))
    expected = sd.tl.score_genes(adata, ["150", "160"], copy=True).obs["score"]
    adata.layers["logged"] = adata.X.copy()
    sd.pp.scale(adata)
    adata.X = adata.layers["logged"].copy()
    np.testing.assert_array_equal(sd.tl.score_genes(adata, ["150", "160"], copy=True).obs["score"], expected)


def test_raw_is_not_scaled_because_x_was(make):
    adata = log_normalize(make(counts()))
    adata.raw = adata.copy()
    sd.pp.scale(adata, max_value=10)
    sd.pp.highly_variable_genes(again := adata.raw.to_adata(), n_top_genes=10)
    assert again.var["highly_variable"].sum() == 10


def test_sums_after_a_concatenation_are_of_counts_or_refused(pbmc):
    log_normalize(pbmc).obs["all"] = "cells"
    joined = ad.concat([pbmc[:1000], pbmc[1000:]])
    assert sd.get.aggregate(joined, "all", "sum").layers["sum"].sum() == 6_254_880
    del joined.layers["counts"]
    with pytest.raises(sd.InputError, match=r"already logged.*layers\['counts'\]"):
        sd.get.aggregate(joined, "all", "sum")


def test_unmarked_logarithms_and_a_few_fractions_are_not_summed(make):
    few = counts(5000)
    few[1234, 5] = 0.5
    for values in (logged(counts()), few):
        with pytest.raises(sd.InputError, match="counts"):
            sd.get.aggregate(make(values, obs={"all": ["cells"] * len(values)}), "all", "sum")


def test_a_declaration_stands_for_its_array_and_no_other(opened, tmp_path):
    ad.AnnData(sp.csr_matrix(FRACTIONAL), obs={"all": ["cells"] * 300}).write_h5ad(tmp_path / "in.h5ad")
    adata = opened(tmp_path / "in.h5ad", values="counts")[::-3, 20:].copy()
    adata.layers["counts"] = adata.X.copy()
    adata.write_h5ad(tmp_path / "again.h5ad")
    for each in (adata, opened(tmp_path / "again.h5ad"), ad.read_h5ad(tmp_path / "again.h5ad")):
        assert kind_of(each) == "counts"
        sc.pp.normalize_total(each)
        assert (kind_of(each), kind_of(each, layer="counts")) == ("normalized", "counts")
        np.testing.assert_allclose(
            sd.get.aggregate(each, "all", "sum").layers["sum"][0], FRACTIONAL[::-3, 20:].sum(0), 1e-5
        )
        del each.layers["counts"]
        with pytest.raises(sd.InputError, match="already normalised"):
            sd.get.aggregate(each, "all", "sum")


def test_a_declaration_outlasts_new_names():
    adata = sd.read(ad.AnnData(FRACTIONAL), values="counts")
    adata.obs_names = "cell " + adata.obs_names
    assert kind_of(adata[:, 100:].copy()) == "counts"


@pytest.mark.parametrize("layer", [None, "raw"])
def test_counts_in_raw_are_not_tested_unless_asked_for(layer, opened, tmp_path):
    values = np.random.default_rng(0).poisson(np.geomspace(5, 50, 200) * np.repeat([3, 1], 150)[:, None])
    stored = ad.AnnData(sp.csr_matrix(values, dtype="f4"), obs={"group": ["a"] * 150 + ["b"] * 150})
    stored.raw = stored.copy()
    stored.X = sp.csr_matrix(logged(values), dtype="f4")
    stored.write_h5ad(tmp_path / "in.h5ad")
    adata = log_normalize(opened(tmp_path / "in.h5ad", layer=layer)) if layer else opened(tmp_path / "in.h5ad")

    def n_found(**options):
        sd.tl.rank_genes_groups(adata, "group", **options)
        return (adata.uns["rank_genes_groups"]["pvals_adj"]["a"] < 0.01).sum()

    assert (n_found(), n_found(use_raw=True)) == (0, 200)
    sd.tl.score_genes(adata, ["150", "160"])
    expected = sd.tl.score_genes(adata, ["150", "160"], use_raw=False, copy=True)
    np.testing.assert_array_equal(adata.obs["score"], expected.obs["score"])


def test_counts_alone_are_refused_for_markers_and_scores(make):
    adata = make(counts(), obs={"group": ["a", "b"] * 150})
    for call in (lambda: sd.tl.rank_genes_groups(adata, "group"), lambda: sd.tl.score_genes(adata, ["150"])):
        with pytest.raises(sd.InputError, match=r"holds counts.*pp\.log1p"):
            call()


@pytest.mark.parametrize("values", [None, "log"])
@pytest.mark.parametrize("offset", [0, 0.37])
def test_raw_keeps_the_base_of_its_logarithm(values, offset, opened, tmp_path):
    logs = np.log2(1 + SMALL + offset * np.sqrt(SMALL))
    stored = ad.AnnData(logs.copy(), obs={"group": list("aaabbb")}, uns={"log1p": {"base": 2}})
    stored.raw = stored.copy()
    stored.X = (logs - logs.mean(axis=0)) / logs.std(axis=0)
    stored.write_h5ad(tmp_path / "in.h5ad")
    expected = np.log2((2 ** logs[:3, 0].mean() - 1) / (2 ** logs[3:, 0].mean() - 1))
    adata = opened(tmp_path / "in.h5ad", layer="raw", values=values)
    assert first_fold_change(adata) == pytest.approx(expected, rel=1e-4)


def test_logging_a_layer_leaves_x_counts(opened, tmp_path):
    cells = typed_cells()
    cells.X.data *= np.random.default_rng(0).uniform(0.1, 0.2, cells.X.nnz).astype("f4")
    cells.write_h5ad(tmp_path / "in.h5ad")
    adata = opened(tmp_path / "in.h5ad", values="counts")
    adata.layers["logged"] = adata.X.copy()
    sd.pp.log1p(adata, layer="logged")
    sd.write(adata, tmp_path / "saved.zarr")
    assert ad.read_zarr(tmp_path / "saved.zarr").uns["scdimred"]["values"] == {"X": "counts", "layer logged": "log"}
    sd.run({"input": tmp_path / "saved.zarr", "output": tmp_path / "out"})
    assert {"normalize_total", "log1p"} <= set(steps_taken(tmp_path / "out"))


@pytest.mark.parametrize("leftover", ["our note", "a first-release record", "scanpy's mark"])
def test_counts_beside_a_leftover_record_run(leftover, tmp_path):
    sd.write(log_normalize(typed_cells()), tmp_path / "logged.h5ad")
    adata = ad.read_h5ad(tmp_path / "logged.h5ad")
    adata.X = typed_cells().X
    if leftover != "our note":
        adata.uns["scdimred"] = {"values": {"X": "log"}} if "record" in leftover else {}
    adata.write_h5ad(tmp_path / "counts.h5ad")
    result = sd.run({"input": tmp_path / "counts.h5ad", "output": tmp_path / "out"})
    np.testing.assert_allclose(np.expm1(dense(result.X)).sum(axis=1), 1e4, rtol=1e-4)


def test_a_run_refuses_a_declaration_that_the_values_rule_out(tmp_path):
    typed_cells().write_h5ad(tmp_path / "in.h5ad")
    with pytest.raises(sd.InputError, match="whole numbers"):
        sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "values": "log"})


def test_quality_and_filters_use_the_counts(pbmc):
    sd.pp.calculate_qc_metrics(pbmc, inplace=True)
    before = pbmc.obs.copy()
    sd.pp.scale(log_normalize(pbmc), zero_center=False)
    sd.pp.calculate_qc_metrics(pbmc, inplace=True)
    assert pbmc.obs.equals(before)
    sd.pp.filter_cells(pbmc, min_counts=2000)
    assert pbmc.n_obs == 1663


def test_without_counts_only_detections_can_be_filtered(make):
    adata = make(logged(counts()))
    for call in (sd.pp.calculate_qc_metrics, lambda each: sd.pp.filter_cells(each, min_counts=5)):
        with pytest.raises(sd.InputError, match="needs the counts"):
            call(adata)
    sd.pp.filter_cells(adata, min_genes=100)
    assert adata.n_obs == ((counts() > 0).sum(axis=1) >= 100).sum()


def narrowed(adata, library=sd, kept_in="layer"):
    if kept_in == "raw":
        adata.raw = adata.copy()
    else:
        adata.layers["counts"] = adata.X.copy()
    library.pp.normalize_total(adata, target_sum=1e4)
    library.pp.log1p(adata)
    sd.pp.highly_variable_genes(adata, n_top_genes=50)
    return adata[::2, adata.var["highly_variable"] | (adata.var_names == "199")].copy()


@pytest.mark.parametrize("kept_in", ["raw", "layer"])
@pytest.mark.parametrize("library", [sd, sc], ids=["sd", "sc"])
def test_restored_counts_are_normalised_by_all_genes_or_refused(library, kept_in, make):
    before = dense((adata := narrowed(make(counts()), library, kept_in)).X)
    sd.pp.restore_counts(adata)
    if library is sc and kept_in == "layer":
        with pytest.raises(sd.InputError, match="totals are gone"):
            sd.pp.normalize_total(adata)
        return
    np.testing.assert_allclose(dense(log_normalize(adata).X), before, rtol=1e-5)
    sd.pp.pca(adata, 5)
    sd.tl.ingest(query := ad.AnnData(counts()[::2]), adata)
    np.testing.assert_allclose(query.obsm["X_pca"], adata.obsm["X_pca"], atol=1e-3)


def test_earlier_totals_belong_to_the_restored_counts_alone(make):
    sd.pp.restore_counts(adata := narrowed(make(counts())))
    adata.X = dense(adata.X) + 1
    sd.pp.normalize_total(adata, target_sum=100)
    np.testing.assert_allclose(adata.X.sum(axis=1), 100, rtol=1e-5)


def test_cells_are_not_judged_by_the_totals_of_the_variable_genes(make):
    adata = narrowed(make(counts()))
    for call in (sd.pp.calculate_qc_metrics, lambda each: sd.pp.filter_cells(each, min_counts=50)):
        with pytest.raises(sd.InputError, match=r"only the 5\d genes"):
            call(adata)


def test_corrected_or_ambient_counts_are_not_taken_for_the_counts(make):
    adata = make(logged(counts()), obs={"all": ["cells"] * 300}, layers={"sct_counts": counts() // 3})
    with pytest.raises(sd.InputError, match="needs the counts"):
        sd.get.aggregate(adata, "all", "sum")
    for name in ("my_counts", "raw_counts"):
        adata.layers[name] = counts()
        assert sd.get.aggregate(adata, "all", "sum").layers["sum"].sum() == 130201


@pytest.mark.parametrize("n_first", [300, 100])
def test_a_note_does_not_vouch_for_cells_that_were_joined_on(n_first):
    first, second = sd.read(ad.AnnData(counts()), values="counts")[:n_first], ad.AnnData(logged(counts(100)))
    second.obs_names = "other " + second.obs_names
    assert kind_of(ad.concat([first, second], uns_merge="first")) == "mixed"


def test_a_few_cells_of_counts_among_logged_ones_are_found(make):
    values = logged(counts(5000))
    values[30:100] = counts(70) * 3
    with pytest.raises(sd.InputError, match="different ways"):
        sd.tl.score_genes(make(values), ["150"])


def test_small_fractional_counts_in_raw_give_way_to_a_logged_x():
    adata = ad.AnnData(FRACTIONAL / 10, obs={"group": ["a", "b"] * 150})
    adata.raw = adata.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    assert first_fold_change(adata) == first_fold_change(adata, use_raw=False)


@pytest.mark.parametrize("decimals", [2, 3])
def test_rounded_logarithms_keep_their_base(decimals):
    assert held_in(element_of(ad.AnnData((logged(counts()) / np.log(2)).round(decimals)))).base == 2


def test_a_file_that_the_first_release_scaled_gives_its_markers(opened, tmp_path):
    adata = log_normalize(ad.AnnData(counts(), obs={"group": ["a", "b"] * 150}))
    expected = first_fold_change(adata)
    sd.pp.scale(adata)
    adata.uns["scdimred"] = {"values": {"X": "scaled"}}
    adata.write_h5ad(tmp_path / "old.h5ad")
    sd.write(opened(tmp_path / "old.h5ad"), tmp_path / "again.h5ad")
    for name in ("old.h5ad", "again.h5ad"):
        assert first_fold_change(opened(tmp_path / name)) == pytest.approx(expected, rel=1e-4)


def test_new_cells_get_the_total_that_scanpy_gave_the_reference():
    sc.pp.normalize_total(reference := ad.AnnData(counts()), target_sum=1e4)
    sc.pp.normalize_total(query := ad.AnnData(counts()))
    for each in (reference, query):
        sc.pp.log1p(each)
    sd.pp.pca(reference, 5)
    sd.tl.ingest(query, reference)
    np.testing.assert_allclose(query.obsm["X_pca"], reference.obsm["X_pca"], atol=1e-3)


def test_seurat_v3_finds_the_counts_under_logged_values(make):
    adata = make(counts())
    expected = sd.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=30, inplace=False)
    adata.layers["counts"] = adata.X.copy()
    found = sd.pp.highly_variable_genes(log_normalize(adata), flavor="seurat_v3", n_top_genes=30, inplace=False)
    assert found.equals(expected)


def test_a_reference_is_followed_as_it_was_at_its_pca(make):
    reference = make(counts())
    reference.layers["counts"] = reference.X.copy()
    sd.pp.scale(log_normalize(reference), max_value=3)
    sd.pp.pca(reference, 5)
    reference.X = reference.layers["counts"].copy()
    sd.pp.log1p(reference, base=2)
    sd.tl.ingest(query := ad.AnnData(counts()), reference)
    np.testing.assert_allclose(query.obsm["X_pca"], reference.obsm["X_pca"], atol=1e-3)


def test_a_reference_that_scanpy_scaled_gives_its_cells_their_pcs_back():
    reference = log_normalize(ad.AnnData(counts()))
    sc.pp.scale(reference, max_value=3)
    sd.pp.pca(reference, 5)
    sd.tl.ingest(query := ad.AnnData(counts()), reference)
    np.testing.assert_allclose(query.obsm["X_pca"], reference.obsm["X_pca"], atol=1e-3)


def test_each_array_of_fractional_counts_keeps_its_own_base():
    adata = sd.read(ad.AnnData(FRACTIONAL), values="counts")
    adata.layers["counts"] = adata.X.copy()
    for name, library, base in (("two", sd, 2), ("e", sc, None), ("ten", sd, 10)):
        adata.X = adata.layers["counts"].copy()
        library.pp.log1p(adata, base=base)
        adata.layers[name] = adata.X.copy()
    assert [held_in(element_of(adata, name)).base for name in ("two", "e", "ten")] == [2, np.e, 10]


def test_notes_are_plain_json(make):
    sd.pp.scale(adata := log_normalize(make(counts())))
    assert json.loads(adata.uns["scdimred"]["notes"])["X: scaled"]["before"]["kind"] == "log"

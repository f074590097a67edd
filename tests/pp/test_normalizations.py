"""Pearson residuals, TF-IDF and CLR equal their references, and later steps know what they are."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
import scipy.stats
from sklearn.decomposition import PCA
from support import FORMS, as_form, counts, dense, logged

import scdimred as sd
from scdimred.adapter.modalities import feature_types
from scdimred.adapter.values.held import held_in
from scdimred.adapter.values.matrices import element_of, matrix_of
from scdimred.decomposition import krylov
from scdimred.files.results import write_result
from scdimred.matrix import matrix as matrix_module
from scdimred.matrix import source
from scdimred.matrix.scan import load_dense
from scdimred.preprocessing.pearson import PearsonModel

RNG = np.random.default_rng(1)
GROUP = np.arange(300) % 3
DEPTH = np.geomspace(0.2, 20, 300)[RNG.permutation(300), None]
COUNTS = RNG.poisson((counts() + 0.05) * DEPTH * RNG.lognormal(0, 0.7, (3, 200))[GROUP]).astype("f4")
X = COUNTS.astype(np.float64)


def residuals(x, **arguments):
    return sc.experimental.pp.normalize_pearson_residuals(ad.AnnData(x), inplace=False, **arguments)["X"]


def tfidf(x):
    return np.log1p(1e4 * x / x.sum(axis=1, keepdims=True) * len(x) / x.sum(axis=0))


def clr(x, axis=1):
    return np.log((x + 1) / scipy.stats.gmean(x + 1, axis=axis, keepdims=True))


def seurat_clr(x, axis):
    return np.apply_along_axis(lambda v: np.log1p(v / np.exp(np.log1p(v[v > 0]).sum() / len(v))), axis, x)


CASES = {
    "residuals": (sd.pp.normalize_pearson_residuals, {}, "Pearson residual", residuals(X)),
    "clipped": (sd.pp.normalize_pearson_residuals, {"clip": 2}, "Pearson residual", residuals(X, clip=2)),
    "tfidf": (sd.pp.tfidf, {}, "TF-IDF", tfidf(X)),
    "clr": (sd.pp.clr, {}, "CLR", clr(X)),
    "clr by feature": (sd.pp.clr, {"by": "feature"}, "CLR", clr(X, 0)),
    "seurat": (sd.pp.clr, {"flavor": "seurat"}, "Seurat CLR", seurat_clr(X, 1)),
    "seurat by feature": (sd.pp.clr, {"flavor": "seurat", "by": "feature"}, "Seurat CLR", seurat_clr(X, 0)),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(source, "PARTITION_ROWS", 128)


def close(found, expected, atol=1e-5):
    np.testing.assert_allclose(dense(found), expected, rtol=1e-5, atol=atol)


def cells(form, folder, values=COUNTS):
    adata = as_form(values, form, folder)
    adata.obs["group"] = pd.Categorical(GROUP.astype(str))
    return adata


def normalized(case, form, folder):
    step, arguments, _, expected = CASES[case]
    adata = cells(form, folder)
    step(adata, **arguments)
    return adata, expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_values_equal_the_reference(case, form, tmp_path):
    adata, expected = normalized(case, form, tmp_path)
    assert hasattr(adata.X, "compute") == (form not in ("csr", "dense"))
    close(adata.X, expected)


@pytest.mark.parametrize("form", ["csr", "csr file"])
@pytest.mark.parametrize("case", ["residuals", "clipped", "tfidf", "clr", "seurat by feature"])
def test_values_and_kind_survive_subsets_and_stores(case, form, tmp_path):
    (adata, expected), (step, arguments, kind, _) = normalized(case, form, tmp_path), CASES[case]
    adata = adata[::-2, 3:].copy()
    sd.write(adata, tmp_path / "written.h5ad")
    write_result(adata, tmp_path / "result.zarr")
    for each in (adata, sd.read(tmp_path / "written.h5ad"), sd.read(tmp_path / "result.zarr")):
        close(each.X, expected[::-2, 3:])
        assert held_in(element_of(each)).kind == kind
        for again in (sd.pp.log1p, sd.pp.normalize_total, lambda data: step(data, **arguments)):
            with pytest.raises(sd.InputError, match=f"holds {kind} values"):
                again(each)


@pytest.mark.parametrize(("theta", "clip"), [(np.inf, np.inf), (np.inf, None), (0.5, None), (100, 0)])
@pytest.mark.parametrize(("dtype", "error"), [("f4", 1e-5), ("f8", 1e-9)])
def test_residuals_of_extreme_depths_and_empty_cells(theta, clip, dtype, error):
    x = np.round(X * np.geomspace(0.1, 3000, 300)[:, None] / 2)
    x[7], x[:, 5] = 0, 0
    expected, used = np.zeros_like(x), np.ix_(x.any(axis=1), x.any(axis=0))
    expected[used] = residuals(x[used], theta=theta, clip=clip or (np.sqrt(300) if clip is None else 0))
    matrix = PearsonModel(theta, clip).fit_transform(matrix_of(ad.AnnData(sp.csr_matrix(x.astype(dtype)))))
    scale = 1 if np.isfinite(theta) else np.sqrt(x.max())  # Poisson residuals are differences of numbers this large
    np.testing.assert_allclose(load_dense(matrix), expected, rtol=error, atol=error * scale)


@pytest.mark.parametrize("step", [sd.pp.tfidf, sd.pp.clr])
def test_empty_cells_and_features_stay_finite(step):
    adata = ad.AnnData(np.pad(COUNTS, 1))
    step(adata)
    assert np.isfinite(adata.X).all()
    assert not adata.X[0].any()


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
@pytest.mark.parametrize("case", ["residuals", "clr"])
def test_pca_never_fills_a_block(case, solver, tmp_path, monkeypatch):
    adata, expected = normalized(case, "csr file", tmp_path)
    monkeypatch.delattr(matrix_module, "filled")
    sd.pp.pca(adata, 5, svd_solver=solver, tol=1e-7)
    reference = PCA(5, svd_solver="full").fit(expected)
    close(adata.uns["pca"]["variance"], reference.explained_variance_)
    close(adata.obsm["X_pca"], reference.transform(expected), atol=2e-3)


@pytest.mark.parametrize("form", ["dense", "csr file"])
@pytest.mark.parametrize(
    "arguments", [{}, {"theta": 10, "clip": 1.5}, {"batch_key": "batch"}, {"batch_key": "batch", "theta": np.inf}]
)
def test_variable_genes_equal_scanpy(arguments, form, tmp_path):
    x, batch = COUNTS.copy(), pd.Categorical(np.repeat(["c", "a", "b"], [150, 40, 110]), ["c", "b", "a"])
    x[:150, 3] = 0
    ours, theirs = as_form(x, form, tmp_path), ad.AnnData(x.astype("f8"))
    for adata, pp in ((ours, sd.pp), (theirs, sc.experimental.pp)):
        adata.obs["batch"] = batch
        pp.highly_variable_genes(adata, flavor="pearson_residuals", n_top_genes=40, **arguments)
    assert set(ours.var) == set(theirs.var)
    for column in theirs.var:
        close(ours.var[column].to_numpy(float), theirs.var[column].to_numpy(float), atol=0)


def test_arguments_of_residuals():
    adata = ad.AnnData(COUNTS / 3, layers={"counts": COUNTS}, obsm={"tags": COUNTS[:, -9:]})
    with pytest.raises(sd.InputError, match="needs counts"):
        sd.pp.normalize_pearson_residuals(adata)
    close(sd.pp.normalize_pearson_residuals(adata, check_values=False, inplace=False)["X"], residuals(X / 3))
    close(sd.pp.normalize_pearson_residuals(adata, layer="counts", copy=True).layers["counts"], residuals(X))
    close(sd.pp.normalize_pearson_residuals(adata, obsm="tags", copy=True).obsm["tags"], residuals(X[:, -9:]))
    close(adata.X, X / 3)
    for wrong in ({"theta": 0}, {"clip": -1}, {"obsm": "tag"}, {"obsm": "tags", "layer": "counts"}):
        with pytest.raises(sd.InputError, match=next(iter(wrong))):
            sd.pp.normalize_pearson_residuals(adata, **wrong)


@pytest.mark.parametrize("wide", [False, True])
def test_lsi_is_a_truncated_svd_without_the_component_of_depth(wide, tmp_path, monkeypatch):
    if wide:  # the space of the solver is then small, and in float32
        monkeypatch.setattr(krylov, "WIDE_BYTES", 0)
        monkeypatch.setattr(krylov, "NARROWED_BYTES", 0)
    adata, expected = normalized("tfidf", "csr file", tmp_path)
    sd.pp.pca(adata, 6, zero_center=False, max_depth_correlation=0.75, svd_solver="randomized", tol=1e-4)
    left, values, _ = np.linalg.svd(expected, full_matrices=False)
    scores = (left * values)[:, :6]
    correlations = np.abs(np.corrcoef(np.log1p((X > 0).sum(axis=1)), scores.T)[0, 1:])
    assert correlations[0] > 0.75
    close(np.abs(adata.uns["pca"]["depth_correlation"]), correlations, atol=1e-3)
    close(np.abs(adata.obsm["X_pca"]), np.abs(scores[:, correlations <= 0.75]), atol=0.1)
    assert adata.varm["PCs"].shape[1] == len(adata.uns["pca"]["variance"]) == adata.obsm["X_pca"].shape[1]


@pytest.mark.parametrize("form", ["csr", "csr file"])
@pytest.mark.parametrize("case", ["residuals", "tfidf", "clr", "seurat"])
def test_markers_and_detections(case, form, tmp_path):
    adata, values = normalized(case, form, tmp_path)
    values, own = logged(X) if case == "residuals" else values, GROUP == 0
    sd.tl.rank_genes_groups(adata, "group")
    found = sc.get.rank_genes_groups_df(adata, "0").set_index("names").loc[adata.var_names]
    close(found["scores"], scipy.stats.ttest_ind(values[own], values[~own], equal_var=False).statistic, atol=1e-4)
    unlog = np.exp if case == "clr" else np.expm1
    close(found["logfoldchanges"], np.log2(unlog(values[own].mean(axis=0)) / unlog(values[~own].mean(axis=0))), 1e-4)
    close(found["pct_nz_group"], (X[own] > 0).mean(axis=0))
    close(sd.get.aggregate(adata, "group", "count_nonzero").layers["count_nonzero"][0], (X[own] > 0).sum(axis=0))
    close(sd.pp.filter_genes(adata, min_cells=1, inplace=False)[1], (X > 0).sum(axis=0))
    sd.pl.dotplot(adata, ["1", "2"], "group", show=False)


def test_markers_after_residuals_keep_the_totals_of_all_genes_or_refuse(tmp_path):
    adata = normalized("residuals", "csr file", tmp_path)[0][:, :20].copy()
    sd.tl.rank_genes_groups(adata, "group")
    expected = scipy.stats.ttest_ind(logged(X)[GROUP == 0, :20], logged(X)[GROUP > 0, :20], equal_var=False).statistic
    close(adata.uns["rank_genes_groups"]["scores"]["0"], np.sort(expected)[::-1], atol=1e-4)
    in_memory = normalized("residuals", "csr", tmp_path)[0]
    few_genes = in_memory[:, :20].copy()
    del in_memory.layers["counts"]
    for adata in (in_memory, few_genes):
        with pytest.raises(sd.InputError, match=r"holds Pearson residual values\. Keep the counts"):
            sd.tl.rank_genes_groups(adata, "group")


@pytest.mark.parametrize("form", ["csr", "csr file"])
@pytest.mark.parametrize("case", ["residuals", "tfidf", "clr"])
def test_clusters_are_found_and_the_fit_is_not_reused(case, form, tmp_path):
    adata, _ = normalized(case, form, tmp_path)
    sd.pp.pca(adata, 3, max_depth_correlation=0.75)
    sd.pp.neighbors(adata, metric="cosine")
    sd.tl.leiden(adata, "auto")
    assert sd.metrics.adjusted_rand_index(adata.obs["group"], adata.obs["leiden"]) > 0.9
    with pytest.raises(sd.InputError, match=f"after {CASES[case][2]}, which cannot be repeated"):
        sd.tl.ingest(ad.AnnData(COUNTS), adata)
    sd.pp.pca(adata, 3, svd_solver="incremental")
    with pytest.raises(sd.InputError, match="cannot pool"):
        sd.pp.pca(adata.copy(), 3, state=adata)


@pytest.mark.parametrize("form", ["csr", "csr file"])
def test_antibodies_beside_genes(form, tmp_path):
    var = pd.DataFrame({"feature_types": ["GEX"] * 180 + ["ADT"] * 20}, index=[f"f{n}" for n in range(200)])
    adata = as_form(COUNTS, form, tmp_path, var=var)
    for step in (sd.pp.normalize_total, sd.pp.normalize_pearson_residuals, sd.pp.tfidf):
        with pytest.raises(sd.InputError, match="180 Gene Expression and 20 Antibody Capture features together"):
            step(adata)
    sd.pp.clr(adata)
    adata = sd.read(adata, feature_types="Gene Expression")
    sd.pp.normalize_total(adata, target_sum=1e4)
    write_result(adata[5:].copy(), tmp_path / "result.zarr")
    result = sd.read(tmp_path / "result.zarr")
    close(result.X, np.expm1(logged(X[5:, :180])))
    close(result.obsm["protein_clr"], clr(X[5:, 180:]))
    assert list(result.uns["protein_clr"]["features"]) == list(var.index[180:])


@pytest.mark.parametrize("as_array", [np.array, sp.csr_matrix, pd.DataFrame])
def test_antibodies_in_obsm(as_array):
    adata = ad.AnnData(COUNTS)
    tags = as_array(COUNTS[:, -9:].astype(int))
    adata.obsm["protein"] = tags.set_axis(adata.obs_names) if as_array is pd.DataFrame else tags
    sd.pp.clr(adata, obsm="protein", flavor="seurat")
    close(adata.obsm["protein_clr"], seurat_clr(X[:, -9:], 1))
    assert type(adata.obsm["protein_clr"]) is type(tags)
    close(adata.obsm["protein"], X[:, -9:])
    close(adata.X, X)
    with pytest.raises(sd.InputError, match="holds Seurat CLR values"):
        sd.pp.clr(adata, obsm="protein_clr")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["chr1:100-200", "chr1-100-200", "chrX_0_50", "1:5-900", "2L-10-700", "GL000194.1-100-900"], "PPPPPP"),
        (["CD3E", "IGHV3-30-2", "AC012345.1-201", "KRTAP5-1", "ADTRP", "7SK", "0"], "GGGGGGG"),
        (["CD3E", "IGHV3-30-2", "chr1.100.200", "CD3_TotalSeqB", "CD4|AHS0032|pAbO"], "GGPAA"),
        ([*(f"gene{n}" for n in range(99)), "chr1:100-200"], "G" * 100),
    ],
)
def test_features_are_known_by_name(names, expected):
    var = pd.DataFrame({"feature_type": "protein_coding"}, index=names)
    assert "".join(each[0] for each in feature_types(var)) == expected

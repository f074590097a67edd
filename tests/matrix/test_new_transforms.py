"""Transforms that the package knows nothing about work in every statistic, step and store."""

import json
import subprocess
import sys
from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.stats
from sklearn.decomposition import PCA
from support import as_form, counts, dense

import scdimred as sd
from scdimred.adapter.values.held import held_in
from scdimred.adapter.values.matrices import element_of, matrix_of, set_matrix
from scdimred.files.results import write_result
from scdimred.matrix import matrix as matrix_module
from scdimred.matrix import source
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.recipe import matrix_from, recipe_of
from scdimred.matrix.scan import load_dense, load_sparse
from scdimred.matrix.transforms import Log1p, LowRank, Transform
from scdimred.preprocessing.scaling import Scaler
from scdimred.stats.gram import scatter
from scdimred.stats.grouped import grouped_sums
from scdimred.stats.grouped_gram import scatters
from scdimred.stats.moments import Groups, moments
from scdimred.stats.ranks import exact_rank_sums
from scdimred.stats.totals import cell_totals

COUNTS = counts()[:, ::5]
N, G = COUNTS.shape
GROUPS = Groups(np.arange(N) % 3, 3)
WEIGHTS = np.linspace(0.5, 3, G)
SOLVERS = ("covariance_eigh", "randomized", "incremental")


@dataclass(frozen=True, eq=False)
class CenterCells(Transform):
    yields = "cell-centred"
    per_cell = ("means",)
    per_gene = ("ones",)

    means: np.ndarray
    ones: np.ndarray

    def apply(self, block, rows):
        """The whole change is in `low_rank`."""

    def slope(self):
        return 1.0

    def low_rank(self):
        return LowRank(-self.means[:, None], self.ones[:, None])


@dataclass(frozen=True, eq=False)
class WeighGenes(Transform):
    yields = "weighted"
    per_gene = ("weights",)

    weights: np.ndarray

    def apply(self, block, rows):
        block.data[:] *= self.weights[block.indices]

    def slope(self):
        return self.weights


@dataclass(frozen=True, eq=False)
class ClippedExcess(Transform):
    yields = "clipped excess"
    per_cell = ("depths",)
    per_gene = ("shares",)
    dense = True

    depths: np.ndarray
    shares: np.ndarray
    limit: float

    def apply(self, block, rows):
        expected = np.outer(self.depths[rows], self.shares).ravel()
        np.clip(block.data - expected, -self.limit, self.limit, out=block.data)


# Each takes a Matrix and its values in numpy, and returns both transformed.
def log(matrix, x):
    return matrix.then(Log1p()), np.log1p(x)


def centre(matrix, x):
    return matrix.then(CenterCells(x.mean(axis=1), np.ones(G))), x - x.mean(axis=1, keepdims=True)


def weigh(matrix, x):
    return matrix.then(WeighGenes(WEIGHTS)), x * WEIGHTS


def clip(matrix, x):
    depths, shares = COUNTS.sum(axis=1), COUNTS.sum(axis=0) / COUNTS.sum()
    return matrix.then(ClippedExcess(depths, shares, 2.5)), (x - np.outer(depths, shares)).clip(-2.5, 2.5)


def scale(matrix, x):
    return Scaler().fit_transform(matrix), scipy.stats.zscore(x, ddof=1)


def scale_and_clip(matrix, x):
    return Scaler(max_value=2).fit_transform(matrix), scipy.stats.zscore(x, ddof=1).clip(-2, 2)


SPARSE = [(weigh,), (log, centre), (log, centre, scale), (log, centre, weigh, centre), (scale, weigh, centre, scale)]
DENSE = [(clip,), (log, centre, scale_and_clip), (log, centre, clip), (scale, clip, centre)]


def named(chains):
    return pytest.mark.parametrize("chain", chains, ids=lambda chain: "-".join(each.__name__ for each in chain))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(source, "PARTITION_ROWS", 128)
    monkeypatch.setattr(source, "BLOCK_ROWS", 50)
    monkeypatch.setattr(matrix_module, "BLOCK_ENTRIES", 20 * G)


def transformed(chain, matrix=None):
    matrix = matrix or Matrix.of(source.array_source("X", sp.csr_matrix(COUNTS)))
    x = COUNTS.astype(np.float64)
    for step in chain:
        matrix, x = step(matrix, x)
    return matrix, x


def annotated(chain, form, folder):
    adata = as_form(COUNTS, form, folder)
    matrix, x = transformed(chain, matrix_of(adata))
    set_matrix(adata, matrix)
    return adata, x


def close(found, expected, atol=1e-5):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=atol)


@named(SPARSE + DENSE)
def test_statistics_and_subsets_equal_numpy(chain):
    whole, values = transformed(chain)
    rows, genes = np.random.default_rng(0).integers(N, size=N), np.arange(G)[::-3]
    for matrix, x in ((whole, values), (whole.take(rows, genes), values[rows][:, genes])):
        close(load_dense(matrix), x)
        close(load_sparse(matrix).toarray() + (0 if matrix.offset is None else matrix.offset), x)
        close(moments(matrix).mean, x.mean(axis=0))
        close(moments(matrix).variance(), x.var(axis=0, ddof=1))
        close(scatter(matrix).mean, x.mean(axis=0))
        close(scatter(matrix).scatter / (N - 1), np.cov(x.T))
        parts = [x[GROUPS.codes == group] for group in range(3)]
        close(moments(matrix, GROUPS).variance(), [each.var(axis=0, ddof=1) for each in parts])
        close(scatters(matrix, GROUPS)[0][1].scatter / (len(parts[1]) - 1), np.cov(parts[1].T))
        for sums in (grouped_sums(matrix, GROUPS), next(exact_rank_sums(matrix, GROUPS)).table[0]):
            close(sums, [each.sum(axis=0) for each in parts], atol=1e-4)


@named(SPARSE + DENSE)
@pytest.mark.parametrize("solver", SOLVERS)
def test_pca_equals_scikit_learn(chain, solver, tmp_path, monkeypatch):
    adata, x = annotated(chain, "csr file", tmp_path)
    if chain in SPARSE:
        monkeypatch.delattr(matrix_module, "filled")  # no block may be made dense
    sd.pp.pca(adata, 5, svd_solver=solver, tol=1e-7, scale=chain == (log, centre))
    x = scipy.stats.zscore(x, ddof=1) if chain == (log, centre) else x
    reference = PCA(5, svd_solver="full").fit(x)
    close(adata.uns["pca"]["variance"], reference.explained_variance_)
    close(adata.uns["pca"]["variance_ratio"], reference.explained_variance_ratio_)
    close(adata.obsm["X_pca"], reference.transform(x), atol=2e-3)


def test_regression_and_classifiers_see_the_low_rank_term(tmp_path):
    (lazy, x), results = annotated((log, centre), "csr file", tmp_path), []
    for adata in (lazy, sd.read(ad.AnnData(x.astype("f4")), values="continuous")):
        adata.layers["values"] = adata.X
        adata.obs["depth"], adata.obs["group"] = COUNTS.sum(axis=1), pd.Categorical(GROUPS.codes.astype(str))
        sd.tl.rank_genes_groups(adata, "group", method="logreg", layer="values")
        sd.pp.regress_out(adata, ["depth"])
        results.append((adata.uns["rank_genes_groups"]["scores"]["0"], dense(adata.X)))
    close(results[0][0], results[1][0], atol=1e-3)
    design = np.c_[np.ones(N), COUNTS.sum(axis=1)]
    close(results[0][1], x - design @ np.linalg.lstsq(design, x)[0])


@pytest.mark.parametrize("form", ["csr", "csr file"])
@pytest.mark.parametrize(
    ("chain", "kind"), [((log, centre), "cell-centred"), ((weigh,), "weighted"), ((clip,), "clipped excess")]
)
def test_values_and_their_kind_survive_subsets_and_stores(chain, kind, form, tmp_path):
    adata, x = annotated(chain, form, tmp_path)
    adata, x = adata[10::2, 3:].copy(), x[10::2, 3:]
    sd.write(adata, tmp_path / "written.zarr")
    write_result(adata, tmp_path / "result.zarr")
    for each in (adata, sd.read(tmp_path / "written.zarr"), sd.read(tmp_path / "result.zarr")):
        close(dense(each.X), x)
        assert held_in(element_of(each)).kind == kind
        with pytest.raises(sd.InputError, match=f"holds {kind} values|negative values"):
            sd.pp.log1p(each)
    assert sp.issparse(ad.read_zarr(tmp_path / "written.zarr").X) == (kind == "weighted")


def test_what_cannot_be_done_is_refused(tmp_path):
    adata, _ = annotated((log, centre), "csr file", tmp_path)
    with pytest.raises(sd.InputError, match="no counts to total"):
        cell_totals(matrix_of(adata))
    sd.pp.pca(adata, 5)
    with pytest.raises(sd.InputError, match="after cell-centred, which cannot be repeated"):
        sd.tl.ingest(ad.AnnData(COUNTS), adata)


@pytest.mark.parametrize("change", [{"kind": "os.system"}, {"kind": "Matrix"}, {"weights": WEIGHTS[1:]}])
def test_a_stored_transform_must_be_known_and_fit(change):
    matrix, _ = transformed((weigh,))
    recipe = recipe_of(matrix)
    recipe["transforms"][0] |= change
    with pytest.raises(ValueError, match=r"no transform called|do not fit"):
        matrix_from(recipe, matrix.source)


def test_two_transforms_cannot_share_a_name():
    with pytest.raises(TypeError, match="already has a transform called Scale"):
        type("Scale", (Transform,), {})


def test_reading_a_result_knows_every_transform_of_the_package():
    code = """
import importlib, json, pkgutil, scdimred.files.results
from scdimred.matrix.transforms import TRANSFORMS
known = sorted(TRANSFORMS)
for module in pkgutil.iter_modules(scdimred.preprocessing.__path__, "scdimred.preprocessing."):
    importlib.import_module(module.name)
scdimred.pp, scdimred.tl
print(json.dumps([known, sorted(TRANSFORMS)]))
"""
    known, defined = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert known == defined
    assert {"Expm1", "Log1p", "Normalize", "Residual", "Scale"} <= set(known)  # the names in stored results

"""Each object is fitted to some cells and applied to others."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import decomposition
from support import counts, logged

import scdimred as sd
from scdimred.decomposition.pca import PCA
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.scan import load_dense
from scdimred.matrix.source import array_source
from scdimred.preprocessing.normalization import Logarithm, Normalizer
from scdimred.preprocessing.scaling import Scaler
from scdimred.selection.variable_genes import VariableGenes

TRAIN, TEST = np.split(counts(400).astype(np.float64), [300])


def matrix(values):
    return Matrix.of(array_source("X", sp.csr_matrix(values)))


def test_new_cells_get_the_fitted_median_and_excluded_genes():
    counted = (0.07 * TRAIN.sum(axis=1, keepdims=True) >= TRAIN).all(axis=0)
    assert 0 < counted.sum() < len(counted)
    normalized = Normalizer(max_fraction=0.07).fit(matrix(TRAIN)).transform(matrix(TEST))
    expected = TEST / TEST[:, counted].sum(axis=1, keepdims=True) * np.median(TRAIN[:, counted].sum(axis=1))
    np.testing.assert_allclose(load_dense(Logarithm(2).fit_transform(normalized)), np.log2(1 + expected))


@pytest.mark.parametrize("zero_center", [True, False])
def test_new_cells_may_have_zeros_where_the_fitted_ones_had_none(zero_center):
    train = TRAIN + 100
    scaled = Scaler(zero_center, 200).fit(matrix(train)).transform(matrix(TEST))
    expected = ((TEST - zero_center * train.mean(axis=0)) / train.std(axis=0, ddof=1)).clip(-200, 200)
    np.testing.assert_allclose(load_dense(scaled), expected, atol=1e-9)


def test_scaling_is_undone_exactly_unless_it_clipped():
    exact, clipping = Scaler(max_value=100), Scaler(max_value=2)
    scaled = [matrix(load_dense(each.fit_transform(matrix(TRAIN))).astype("f4")) for each in (exact, clipping)]
    assert np.array_equal(exact.restored(scaled[0]).toarray(), TRAIN)
    assert clipping.restored(scaled[1]) is None
    unclipped = np.abs(load_dense(scaled[1])) < 2
    assert np.array_equal(load_dense(clipping.inverse_transform(scaled[1]))[unclipped], TRAIN[unclipped])


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized", "incremental", "in parts"])
def test_pca_projects_new_cells_as_scikit_learn_does(solver, scale):
    train, test = logged(TRAIN), logged(TEST)
    if solver == "in parts":
        fitted = PCA(5, scale=scale)
        for part in np.array_split(train, 3):
            fitted.partial_fit(matrix(part))
    else:
        fitted = PCA(5, solver, scale=scale, tolerance=1e-9).fit(matrix(train))
    std = train.std(axis=0, ddof=1) if scale else 1
    expected = decomposition.PCA(5, svd_solver="full").fit(train / std).transform(test / std)
    np.testing.assert_allclose(fitted.transform(matrix(test), np.float64), expected, atol=1e-6)


def test_partial_fit_does_not_silently_forget_a_plain_fit():
    with pytest.raises(sd.InputError, match="solver='incremental'"):
        PCA(5).fit(matrix(TRAIN)).partial_fit(matrix(TEST))


def test_variable_genes_of_the_fitted_cells_are_kept_in_new_ones():
    train = TRAIN.copy()
    train[::10, planted := [60, 100, 140]] *= 30
    fitted = VariableGenes("seurat_v3", 3).fit(matrix(train))
    assert np.array_equal(load_dense(fitted.transform(matrix(TEST))), TEST[:, planted])


@pytest.mark.parametrize("fitted", [Normalizer(max_fraction=0.07), Scaler(), PCA(5), VariableGenes("seurat_v3", 3)])
def test_other_genes_are_refused(fitted):
    with pytest.raises(sd.InputError, match="fit was to 200 genes, and these cells have 199"):
        fitted.fit(matrix(TRAIN)).transform(matrix(TEST[:, 1:]))

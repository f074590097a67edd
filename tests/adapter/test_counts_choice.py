"""A run and a step take the same matrix for the counts."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from support import counts, dense, logged

import scdimred as sd
from scdimred.adapter.values.expression import find_counts
from scdimred.files.reading import read_counts
from scdimred.matrix.scan import load_dense

CORRECTED = {"other zeros": counts() // 3, "same zeros": np.ceil(counts() / 3)}


def write(path, layers, raw=None):
    layers = {name: sp.csr_matrix(values) for name, values in layers.items()}
    adata = ad.AnnData(sp.csr_matrix(logged(counts())), layers=layers, uns={"log1p": {"base": None}})
    if raw is not None:
        adata.raw = ad.AnnData(sp.csr_matrix(raw))
    adata.write_h5ad(path)
    return path


def assert_both_find_the_counts(path):
    np.testing.assert_array_equal(dense(read_counts(path).X), counts())
    np.testing.assert_array_equal(load_dense(find_counts(sd.read(path)).matrix), counts())


@pytest.mark.parametrize("zeros", CORRECTED)
@pytest.mark.parametrize("name", ["sct_counts", "ambient_counts", "raw_denoised"])
def test_raw_wins_over_a_layer_of_corrected_counts(name, zeros, tmp_path):
    assert_both_find_the_counts(write(tmp_path / "a.h5ad", {name: CORRECTED[zeros]}, raw=counts()))


def test_of_other_layers_the_one_with_the_zeros_of_x_wins(tmp_path):
    layers = {"sct_counts": CORRECTED["other zeros"], "original_counts": counts()}
    assert_both_find_the_counts(write(tmp_path / "a.h5ad", layers))


@pytest.mark.parametrize(
    "layers",
    [{"sct_counts": CORRECTED["other zeros"]}, {"sct_counts": CORRECTED["same zeros"], "original_counts": counts()}],
)
def test_a_doubtful_layer_is_used_only_when_named(layers, tmp_path):
    path = write(tmp_path / "a.h5ad", layers)
    assert find_counts(sd.read(path)) is None
    with pytest.raises(sd.InputError, match=r"layer sct_counts holds counts.*layer="):
        read_counts(path)
    np.testing.assert_array_equal(dense(read_counts(path, layer="sct_counts").X), layers["sct_counts"])
    np.testing.assert_allclose(dense(read_counts(path, values="log").X), logged(counts()))


def test_the_only_matrix_of_a_file_needs_no_naming(tmp_path):
    ad.AnnData(layers={"RNA": sp.csr_matrix(counts())}).write_h5ad(path := tmp_path / "a.h5ad")
    np.testing.assert_array_equal(dense(read_counts(path).X), counts())

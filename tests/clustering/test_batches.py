"""After batch correction, the tree neither splits a type by batch nor joins a type that one batch has."""

import anndata as ad
import numpy as np
import pytest
from support import shared

import scdimred as sd
from scdimred.clustering.batches import balanced_sample, parts_own_type
from scdimred.stats.grouped import cross_table
from scdimred.stats.moments import Groups


@pytest.mark.parametrize(
    ("by_batch", "expected"),
    [
        ([[200, 5], [300, 300]], True),
        ([[200, 200], [300, 300]], False),  # both sides are mixed
        ([[300, 5], [15, 300]], False),  # the batches were left apart
        ([[8, 0], [300, 300]], False),  # too few cells
        ([[200, 0], [300, 20]], False),  # the other batch is small everywhere
    ],
)
def test_a_side_is_one_batchs_own_only_if_that_batch_mixes_on_the_other(by_batch, expected):
    assert parts_own_type(np.array(by_batch), np.array([[0, 1]])).tolist() == [expected]


def sampled(counts):
    pieces, batches = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    batches = Groups(batches, counts.shape[1])
    return cross_table(balanced_sample(Groups(pieces, len(counts)), batches, 0), batches)


def test_pieces_get_about_one_mixture_and_mixed_or_small_ones_stay_whole():
    kept = sampled(np.array([[3000, 7000], [7000, 3000], [2000, 2000], [80, 5], [5, 80]]))
    np.testing.assert_allclose(kept[:2], 3000, rtol=0.05)
    np.testing.assert_array_equal(kept[2:], [[2000, 2000], [80, 5], [5, 80]])


def test_a_piece_of_one_small_batch_keeps_enough_cells():
    counts = np.zeros((3, 500), int)
    counts[0], counts[1, 7], counts[2, 8] = 100, 2000, 150
    np.testing.assert_allclose(sampled(counts).sum(axis=1)[1:], [500, 100], rtol=0.15)


def test_stimulated_and_resting_monocytes_are_one_cluster(tmp_path):
    adata = ad.read_h5ad(shared("studies/kang_ifnb_13k.h5ad"))
    adata.obs["sample"] = adata.obs["donor"].astype(str) + adata.obs["condition"].astype(str)
    adata.write_h5ad(path := tmp_path / "in.h5ad")
    config = {"input": path, "output": tmp_path / "out", "batch": "sample", "donor": "donor", "condition": "condition"}
    result = sd.run(config)
    clusters = result.obs["leiden"][result.obs["cell_type"] == "CD14 Mono"].value_counts(normalize=True)
    assert clusters.iloc[0] > 0.95
    found, labelled = (
        sd.tl.differential_abundance(result, "condition", donor="donor", groupby=key).set_index("group")
        for key in ("leiden", "cell_type")
    )
    for share in ("share", "share_reference"):
        assert found[share][clusters.index[0]] == pytest.approx(labelled[share]["CD14 Mono"], abs=0.02)

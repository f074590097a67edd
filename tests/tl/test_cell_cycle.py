"""The phases of the cell cycle, against scanpy."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from support import FORMS, as_form, counts, logged

import scdimred as sd

GENES = {"s_genes": ["150", "190", "120", "absent"], "g2m_genes": ["160", "199", "80", "170", "150"]}


@pytest.mark.parametrize("options", [{}, {"n_bins": 8, "random_state": 3, "ctrl_as_ref": False}])
@pytest.mark.parametrize("form", FORMS)
def test_scores_and_phases_are_scanpys(form, options, tmp_path):
    ours, theirs = as_form(logged(counts()), form, tmp_path), ad.AnnData(logged(counts()))
    sd.tl.score_genes_cell_cycle(ours, **GENES, **options)
    sc.tl.score_genes_cell_cycle(theirs, **GENES, **options)
    np.testing.assert_allclose(ours.obs[["S_score", "G2M_score"]], theirs.obs[["S_score", "G2M_score"]], atol=1e-5)
    assert ours.obs["phase"].tolist() == theirs.obs["phase"].tolist() and ours.obs["phase"].nunique() == 3


@pytest.mark.parametrize(("genes", "message"), [([], "g2m_genes is empty"), (["absent"], "no gene 'absent'")])
def test_a_list_without_genes_is_refused(genes, message):
    with pytest.raises(sd.InputError, match=message):
        sd.tl.score_genes_cell_cycle(ad.AnnData(logged(counts())), **GENES | {"g2m_genes": genes})

"""Genes are found by symbol or by id, with or without a version."""

import anndata as ad
import pandas as pd
import pytest
from support import counts

import scdimred as sd
from scdimred.adapter.genes import match_genes

IDS = ["ENSG00000000001", "ENSG00000000002", "ENSMUSG00000000003"]
SYMBOLS = ["CD3E", "AC004556.1", "Actb"]


@pytest.mark.parametrize("stored", ["", ".12"])
@pytest.mark.parametrize("asked", ["", ".12", ".3"])
@pytest.mark.parametrize("by_id", [False, True])
def test_any_name_finds_its_gene(stored, asked, by_id):
    ids = [each + stored for each in IDS]
    var = pd.DataFrame({"feature_name": SYMBOLS}, ids) if by_id else pd.DataFrame({"gene_ids": ids}, SYMBOLS)
    assert match_genes(var, [each + asked for each in IDS[::-1]] + SYMBOLS).tolist() == [2, 1, 0, 0, 1, 2]
    assert match_genes(var, ["AC004556", "AC004556.3", "ENSG00000000009", f"{IDS[0]}.x"]).tolist() == [-1] * 4


def test_an_exact_name_wins():
    var = pd.DataFrame(index=[f"{IDS[0]}.1", f"{IDS[0]}.2", f"{IDS[0]}.2_PAR_Y"])
    assert match_genes(var, [f"{IDS[0]}.2", IDS[0], f"{IDS[0]}_PAR_Y"]).tolist() == [1, 0, 2]


def test_steps_use_the_resolver():
    adata = ad.AnnData(counts()[:, :3], var=pd.DataFrame(index=[f"{each}.7" for each in IDS]))
    sd.pp.subset(adata, genes=IDS[1:])
    assert adata.var_names.tolist() == [f"{each}.7" for each in IDS[1:]]

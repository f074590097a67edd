"""Genes are found by symbol or by id, with or without a version."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import as_form, counts, dense
from support.cell_types import typed_cells

import scdimred as sd
from scdimred.adapter.genes import aligned_genes, find_genes, gene_symbols, match_genes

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


def test_shown_names_are_distinct_and_find_their_genes():
    ids = [f"ENSG{number:011}" for number in range(7)]
    var = pd.DataFrame({"feature_name": pd.Categorical(["A", "B", "B", None, "", ids[5], "nan"])}, ids)
    assert gene_symbols(var).tolist() == ["A", f"B_{ids[1]}", f"B_{ids[2]}", *ids[3:6], "nan"]
    assert find_genes(var, gene_symbols(var)).tolist() == list(range(7))
    assert match_genes(var, ["", "None"]).tolist() == [-1, -1]
    made_unique = pd.DataFrame({"gene_symbols": ["B", "B"]}, ["B", "B-1"])
    assert gene_symbols(made_unique).tolist() == ["B", "B-1"] and find_genes(made_unique, "B") == 0


def test_two_files_are_aligned_by_id_before_symbol_and_never_by_row_number():
    ours = pd.DataFrame({"gene_ids": IDS[:2]}, ["B", "B-1"])
    assert aligned_genes(ours, pd.DataFrame({"gene_ids": [f"{IDS[1]}.4", IDS[0]]}, ["B", "B-1"])).tolist() == [1, 0]
    numbered = [pd.DataFrame({"symbol": list(symbols)}, ["0", "1", "2"]) for symbols in ("ABC", "BAD")]
    assert aligned_genes(*numbered).tolist() == [1, 0, -1]


@pytest.fixture
def by_id(tmp_path):
    """Logged cells whose genes are named by versioned id, with symbols g0, g1, … of which two are TWIN."""
    cells = typed_cells(200)[:, :120]
    var = pd.DataFrame(
        {"feature_name": [*cells.var_names[:-2], "TWIN", "TWIN"]}, [f"ENSG{j:011}.3" for j in range(120)]
    )
    obs = cells.obs.assign(donor=np.arange(200) % 6, condition=np.where(np.arange(200) % 2, "x", "y"))
    adata = as_form(cells.X.toarray(), "csr file", tmp_path, obs=obs, var=var)
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    return adata


def outcomes(adata, genes):
    """The result of each call that names genes."""
    sd.tl.score_genes(adata, genes, n_bins=3, gene_pool=[*genes, *adata.var_names[60:]])
    sd.tl.score_genes_cell_cycle(adata, s_genes=genes[:2], g2m_genes=genes[2:], n_bins=3)
    sd.tl.name_clusters(adata, "type", markers={"first": genes[:2], "second": genes[2:]})
    score = sd.tl.cross_validate(adata, "type", genes=genes).mean
    sd.tl.select_features(adata, "type", "fisher", n_features=2, candidates=genes, keep=genes[:1], exclude=genes[3:])
    sliced = dense(adata[:5, genes].X).tolist(), adata[:, genes[0]].var_names.tolist()
    sd.pp.subset(adata, genes=genes)
    return adata.obs.to_csv(), adata.var.to_csv(), score, sliced


def test_every_argument_takes_symbols_and_ids(by_id):
    expected = outcomes(by_id.copy(), by_id.var_names[[1, 2, 41, 42]])
    assert outcomes(by_id, ["g1", "ENSG00000000002", "ENSG00000000041.9", "g42"]) == expected


def test_an_ambiguous_symbol_is_refused_for_one_gene_and_taken_whole_in_a_set(by_id, caplog):
    message = "'TWIN' is ambiguous.*'ENSG00000000118.3', 'ENSG00000000119.3'"
    with pytest.raises(sd.InputError, match=message):
        by_id[:, "TWIN"]
    with pytest.raises(sd.InputError, match=message):
        sd.pl.dotplot(by_id, ["TWIN"], "type")
    with pytest.raises(KeyError):
        by_id[:, "absent"]
    sd.pp.subset(by_id, genes=["TWIN"])
    assert by_id.n_vars == 2 and "'TWIN' is ambiguous" in caplog.text


def test_tables_show_symbols_beside_the_names(by_id):
    symbol_of = dict(zip(by_id.var_names, gene_symbols(by_id.var), strict=True))
    for table in (sd.pp.highly_variable_genes(by_id, inplace=False), sd.pp.calculate_qc_metrics(by_id)[1]):
        assert table["symbol"].to_dict() == symbol_of
    tests = sd.tl.differential_expression(by_id, "condition", donor="donor")
    sd.tl.rank_features(by_id, "type", "f_test")
    sd.pp.drop_correlated(fewer := by_id.copy(), 0.6)
    dropped = fewer.uns["drop_correlated"]["dropped"]
    for table in (tests, by_id.uns["rank_features"]["f_test"]["by_class"], dropped):
        assert len(table) and table["symbol"].tolist() == [symbol_of[gene] for gene in table["gene"]]
    assert dropped["kept_symbol"].tolist() == [symbol_of[gene] for gene in dropped["kept"]]
    by_id.var_names = gene_symbols(by_id.var)
    assert "symbol" not in sd.pp.highly_variable_genes(by_id, inplace=False)


def test_a_config_names_genes_by_symbol_and_its_reference_maps_cells_named_by_symbol(by_id, tmp_path):
    sd.pp.restore_counts(by_id)
    sd.write(by_id, tmp_path / "in.h5ad")
    steps = ["normalize_total", "log1p", {"pca": {"n_comps": 5}}, {"reference": {"obs": "type"}}]
    steps += [{"score_genes_cell_cycle": {"s_genes": ["g1", "g2"], "g2m_genes": ["g41", "g42"], "n_bins": 3}}]
    steps += [{"select_features": {"labels": "type", "method": "panel", "n_features": 4, "keep": ["g7"]}}]
    result = sd.run({"input": str(tmp_path / "in.h5ad"), "output": str(tmp_path / "out"), "steps": steps})
    assert result.obs.groupby("type", observed=True)[["S_score", "G2M_score"]].mean().idxmax().tolist() == ["a", "b"]
    assert result.uns["select_features"]["panel"].loc[0, ["gene", "symbol"]].tolist() == ["ENSG00000000007.3", "g7"]
    new = typed_cells(200)[:, :118].copy()
    sd.tl.ingest(new, tmp_path / "out" / "reference.h5ad", obs="type")
    assert (new.obs["type"].astype(str) == new.obs["type_original"].astype(str)).mean() > 0.95

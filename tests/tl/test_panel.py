import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import binom, chisquare
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from support import FORMS, as_form
from support.planted import annotated, cell_types, four_samples, interaction, redundancy

import scdimred as sd
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.source import array_source
from scdimred.selection.options import SelectionOptions
from scdimred.selection.panel import panel_design, sample, separation, shortlist, thinning
from scdimred.selection.selectors import GeneRanker, GeneSelector


def panel(adata, labels="label", **options):
    sd.tl.select_features(adata, labels, **{"held_out": False, **options})
    return adata.uns["select_features"]


def positions(genes):
    return [int(gene[1:]) for gene in genes]


def logged(counts, labels, **obs):
    adata = annotated(counts.astype("f4"), labels, sparse=True, **obs)
    sd.pp.normalize_total(adata, target_sum=1000)
    sd.pp.log1p(adata)
    return adata


def counts_of_types(n=900, n_genes=200, n_classes=6):
    rng, labels = np.random.default_rng(0), np.arange(n) % n_classes
    rates = rng.lognormal(-0.5, 1, n_genes) * np.where(rng.random((n_classes, n_genes)) < 0.08, 4, 1)
    return rng.poisson(rates[labels]), labels


def shifted(shifts, n=600, n_genes=30):
    """Normal noise, with the first genes shifted by these amounts in each class."""
    shifts, labels = np.array(shifts, float), np.arange(n) % len(shifts)
    values = np.random.default_rng(0).normal(size=(n, n_genes))
    values[:, : shifts.shape[1]] += shifts[labels]
    return values, np.array(list("abcdefgh"))[labels]


def test_the_default_is_the_panel_unless_a_wrapper_is_meant():
    adata = annotated(*cell_types())
    assert panel(adata, n_features=2)["params"]["method"] == "panel"
    for options in ({"scoring": "balanced_accuracy"}, {"priors": "uniform"}, {"ridge": 0.1}):
        assert panel(adata, n_features=2, **options)["params"]["method"] == "forward"
    assert panel(adata, n_features=1, estimator="GaussianNB", max_candidates=2)["params"]["method"] == "forward"


def test_planted_cases():
    assert panel(redundancy(), n_features=2)["genes"][1] == "g2"
    assert panel(interaction(), n_features=2)["genes"].tolist() == ["g0", "g1"]
    assert panel(four_samples(), "Cancer", n_features=1)["genes"].tolist() in (["G4"], ["G2"], ["G3"])


def test_each_step_equals_solving_the_model_again():
    values, labels = cell_types(400, 12)
    result = panel(annotated(values, labels), n_features=6, capture=1)
    parts = [values[labels == name].astype(float) for name in np.unique(labels)]
    means, variances = np.array([part.mean(0) for part in parts]), np.array([part.var(0) for part in parts])
    variances += (variances.mean(0) + means.var(0)) / np.array([[len(part)] for part in parts])
    within, ridge = variances.mean(0), separation.RIDGE
    covariance = np.mean([np.cov(part.T, ddof=0) for part in parts], axis=0)
    np.fill_diagonal(covariance, (1 + ridge) * within)
    first, second = np.triu_indices(len(parts), 1)
    own = (((variances[first] + variances[second]) / 2 / within + 1) / 2 + ridge) / (1 + ridge)

    def score(genes):
        root = np.linalg.cholesky(covariance[np.ix_(genes, genes)])
        steps = np.linalg.solve(root, (means[first] - means[second])[:, genes].T).T
        return 1 - np.mean((1 + (steps**2 / own[:, genes]).sum(axis=1) / separation.SCALE) ** -2)

    genes = positions(result["genes"])
    for size, gene in enumerate(genes):
        scores = {other: score([*genes[:size], other]) for other in range(12) if other not in genes[:size]}
        assert (gene, result["scores"][size]) == (max(scores, key=scores.get), pytest.approx(scores[gene], abs=1e-5))


def test_the_first_genes_are_the_smaller_panel(monkeypatch):
    monkeypatch.setattr(shortlist, "FEWEST_CANDIDATES", 20)
    monkeypatch.setattr(shortlist, "CANDIDATES_A_CLASS", 1)
    adata = logged(*counts_of_types())
    small, large = (panel(adata, n_features=size) for size in (12, 40))
    assert small["n_candidates"] < large["n_candidates"] < 200
    assert small["genes"].tolist() == large["genes"][:12].tolist()


@pytest.mark.parametrize("most_cells", [30_000, 600])
def test_same_panel_in_every_form_at_any_worker_count(most_cells, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MOST_CELLS", most_cells)
    counts, labels = counts_of_types(2400, 40)
    results = []
    for form, workers in zip(FORMS, [1, 2, 3, 1, 2], strict=True):
        sd.pp.log1p(adata := as_form(counts.astype("f4"), form, tmp_path))
        with sd.settings.override(workers=workers):
            result = panel(adata, labels, n_features=6, held_out=True)
        results.append((result["genes"].tolist(), result["scores"].tolist(), result["held_out_score"]))
    assert results == results[:1] * len(FORMS)
    assert result["n_scored_cells"] == min(most_cells, 2400)
    sd.pp.scale(adata)
    assert panel(adata, labels, n_features=6)["genes"].tolist() == results[0][0]


def test_all_cells_give_the_means_when_a_sample_gives_the_rest(monkeypatch):
    """Fifty cells a class could not find two genes with a shift of 0.2 among 100."""
    monkeypatch.setattr(sample, "MOST_CELLS", 100)
    adata = annotated(*shifted([[0, 0], [0.2, -0.2]], 8000, 100))
    assert set(panel(adata, n_features=2)["genes"]) == {"g0", "g1"}
    monkeypatch.setattr(panel_design, "MOST_AVERAGED", 100)
    assert set(panel(adata, n_features=2)["genes"]) != {"g0", "g1"}


def test_genes_come_with_their_classes_and_a_spare():
    values, labels = shifted([[4, 0], [0, 0], [0, 3]])
    values[:, 7] = values[:, 0] + np.random.default_rng(1).normal(0, 1, len(values))
    values[:, 8] = values[:, 1] + np.random.default_rng(2).normal(0, 1, len(values))
    result = panel(annotated(values, labels), n_features=2)
    table = result["panel"].set_index("gene").loc[["g0", "g1"]]
    assert table[["high_in", "spare"]].to_numpy().tolist() == [["a", "g7"], ["c", "g8"]]
    assert "b" in table["low_in"].iloc[1]
    assert table["spare_correlation"].iloc[0] == pytest.approx(np.corrcoef(values[:, [0, 7]].T)[0, 1], abs=0.01)
    assert "unseparated" not in result
    assert panel(annotated(values, labels), n_features=2, exclude=["g7"])["panel"]["spare"].isin(["g7"]).sum() == 0
    assert (panel(annotated(values[:, :3], labels), n_features=2)["panel"]["spare"] == "").tolist() == [False, True]


def test_classes_that_no_genes_separate_are_named(caplog):
    """c and d differ by no gene, though among 2,000 some seem to. a and b differ, but not in a panel of one."""
    result = panel(annotated(*shifted([[9, 0], [9, 4], [0, 0], [0, 0]], 200, 2000)), n_features=1)
    assert result["unseparated"][["first", "second"]].to_numpy().tolist() == [["c", "d"]]
    assert result["unseparated"]["accuracy"].item() < 0.65
    assert "c and d" in caplog.text


def test_a_floor_on_detection():
    counts, labels = counts_of_types()
    detection = np.max([(counts[labels == label] > 0).mean(axis=0) for label in range(6)], axis=0)
    free, limited = (panel(logged(counts, labels), n_features=30, min_detection=floor) for floor in (None, 0.95))
    assert detection[positions(free["genes"])].min() < 0.95 <= detection[positions(limited["genes"])].min()


@pytest.mark.parametrize("most_cells", [30_000, 300])
def test_limits_on_expression(most_cells, monkeypatch):
    monkeypatch.setattr(sample, "MOST_CELLS", most_cells)
    counts, labels = counts_of_types()
    amounts, adata = 1000 * counts / counts.sum(axis=1, keepdims=True), logged(counts, labels)

    def by_class(values, result):
        return np.array([values[labels == label][:, positions(result["genes"])].mean(axis=0) for label in range(6)])

    free = panel(adata, n_features=15)
    total = by_class(amounts, free).sum(axis=1).max()
    assert panel(adata, n_features=15, max_total_expression=1.01 * total)["genes"].tolist() == free["genes"].tolist()
    limited = panel(adata, n_features=15, max_total_expression=total / 3)
    np.testing.assert_allclose(limited["total_expression"], by_class(amounts, limited).sum(axis=1), rtol=1e-4)
    assert (len(limited["genes"]), limited["total_expression"].max() <= total / 3) == (15, True)
    swaps = limited["panel"][limited["panel"]["spare"] != ""]
    leaving, entering = (by_class(amounts, {"genes": swaps[column]}) for column in ("gene", "spare"))
    assert len(swaps) and (limited["total_expression"][:, None] - leaving + entering).max() <= 1.0001 * total / 3
    assert by_class(np.log1p(amounts), panel(adata, n_features=15, max_expression=2)).max() <= 2
    with pytest.raises(sd.InputError, match="keep= alone"):
        panel(adata, keep=free["genes"], max_total_expression=total / 3)


def test_gene_loss_buys_a_second_gene_for_a_pair_that_rests_on_one():
    shifts = [[12, 3, *[0] * 6], [0, 0, *[0] * 6], [0, 0, *[1.5] * 6]]
    adata = annotated(*shifted(shifts))
    assert "g1" not in panel(adata, n_features=4)["genes"]
    assert {"g0", "g1"} < set(panel(adata, n_features=4, gene_loss=0.3)["genes"])


def test_a_gene_must_survive_the_loss_of_counts():
    """g0 is the cleaner marker, but at two counts a cell it does not outlast thinning."""
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    counts = rng.poisson(1, (2000, 20))
    counts[:, 0], counts[:, 1] = labels * rng.poisson(2.5, 2000), rng.poisson(np.where(labels, 400, 350))
    counts[:, 2] = 1
    sd.pp.log1p(adata := annotated(counts.astype("f4"), labels, sparse=True))
    assert [panel(adata, n_features=1, capture=share)["genes"][0] for share in (1, 0.1)] == ["g0", "g1"]


def test_thinning_is_binomial_and_only_of_counts():
    counts = np.tile([1.0, 6, 0, 500], (4000, 1))
    sizes = np.random.default_rng(0).uniform(0.5, 2, (4000, 1))
    cells = sample.CellSample(sp.csr_matrix(np.log2(1 + counts * sizes)), np.arange(4000), np.zeros(4000, int))
    assert thinning.holds_counts(cells, 2)
    assert not thinning.holds_counts(cells, None)
    kept = (2 ** thinning.thinned(cells, cells, 0.4, 2, 0).values.toarray() - 1) / sizes
    observed = np.bincount(np.rint(0.4 * kept[:, 1]).astype(int), minlength=7)
    assert chisquare(observed, 4000 * binom.pmf(range(7), 6, 0.4)).pvalue > 0.01
    np.testing.assert_allclose(kept.mean(axis=0), counts[0], rtol=0.05)


def test_genes_must_hold_in_every_donor():
    """g0 is the stronger marker on average, but one donor of four lacks it."""
    values, labels = shifted([[0, 0], [0, 1.5]], 1600)
    donors = np.arange(1600) // 400
    values[:, 0] += 4 * (labels == "b") * (donors > 0)
    adata = annotated(values, labels, donor=donors)
    assert [panel(adata, n_features=1, groups=groups)["genes"][0] for groups in (None, "donor")] == ["g0", "g1"]


def test_a_panel_without_labels_finds_the_types():
    counts, labels = counts_of_types()
    counts[:, :20] = 30 * (np.random.default_rng(1).random((len(counts), 20)) < 0.1)  # variable, and meaningless
    result = panel(adata := logged(counts, labels), None, n_features=20, keep=["g30"], held_out=True)
    sd.pp.highly_variable_genes(adata, n_top_genes=20)
    ours, variable = (
        adjusted_rand_score(labels, KMeans(6, n_init=3, random_state=0).fit_predict(adata.X[:, genes].toarray()))
        for genes in (adata.var[column].to_numpy() for column in ("selected", "highly_variable"))
    )
    assert ours > max(0.8, variable + 0.3)
    assert (result["genes"][0], list(result["panel"])) == ("g30", ["gene", "spare", "spare_correlation"])
    assert result["neighbors_kept"] > 5 * 15 / len(counts)
    assert sd.tl.cross_validate(adata, "label").fold_genes is None  # it never saw the labels


def test_panels_are_saved(tmp_path):
    adata = logged(*counts_of_types(300, 40))
    adata.obs["label"] = adata.obs["label"].astype(str) + np.where(np.arange(300) < 150, "/x", "/y")
    panel(adata, None, n_features=3)
    before = panel(adata, n_features=4, held_out=True, max_total_expression=200, gene_loss=0.1, capture=0.5)
    sd.write(adata, tmp_path / "saved.h5ad")
    saved = ad.read_h5ad(tmp_path / "saved.h5ad").uns["select_features"]
    for table in ("panel", "unseparated"):
        assert saved[table].to_numpy().tolist() == before[table].to_numpy().tolist()
    assert sd.tl.cross_validate(sd.read(tmp_path / "saved.h5ad"), "label").mean == before["held_out_score"]


def test_fitted_objects_need_no_anndata():
    values, labels = cell_types()
    matrix, adata = Matrix.of(array_source("values", values)), annotated(values, labels)
    selector = GeneSelector(SelectionOptions(n_features=3, capture=1)).fit(matrix, labels)
    genes = positions(panel(adata, n_features=3, capture=1)["genes"])
    assert selector.transform(matrix).genes.tolist() == sorted(genes)
    sd.tl.rank_features(adata, "label")
    best = positions(adata.uns["rank_features"]["fisher"]["genes"][:4])
    assert GeneRanker().fit(matrix, labels).transform(matrix, 4).genes.tolist() == sorted(best)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_detection": 2}, "from 0 to 1"),
        ({"gene_loss": 1}, "below 1"),
        ({"capture": 0}, "above 0"),
        ({"capture": 0.5}, "needs counts"),
        ({"max_total_expression": "low"}, "must be a number"),
        ({"max_expression": -9}, "No gene"),
        ({"method": "forward", "gene_loss": 0.1}, "applies to method='panel'"),
        ({"labels": None, "method": "fisher"}, "needs labels="),
        ({"labels": None, "scoring": "accuracy"}, "needs labels="),
        ({"n_permutations": 9}, "held_out=True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sd.InputError, match=message):
        panel(annotated(*shifted([[0], [1]], 40)), **options)


def test_counts_must_be_logged_to_find_neighbours():
    counts, labels = counts_of_types(60)
    with pytest.raises(sd.InputError, match="log1p"):
        panel(annotated(counts.astype("f4"), labels), None)


def test_classes_that_are_each_one_group_get_a_note_and_no_score():
    record = panel(annotated(*cell_types()), n_features=3, held_out=True, groups="label")
    assert "never be learnt" in record["held_out_note"] and "held_out_score" not in record

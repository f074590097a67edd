import anndata as ad
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GroupKFold, LeaveOneOut, StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.naive_bayes import GaussianNB
from support import FORMS, as_form
from support.planted import annotated, cell_types, four_samples, interaction, redundancy

import scdimred as sd
from scdimred.matrix import long_tasks
from scdimred.selection.searches import candidates

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


def selected(adata, labels="label", method="forward", **options):
    sd.tl.select_features(adata, labels, method, **options)
    return adata.uns["select_features"]


def positions(genes):
    return [int(gene[1:]) for gene in genes]


def test_four_samples():
    result = selected(adata := four_samples(), "Cancer", cv="loo")
    assert (result["genes"].tolist(), result["scores"].tolist()) == (["G4"], [1])
    assert adata.var["selected"].tolist() == [False, False, False, True]
    assert "held_out_score" not in result
    assert "too few" in result["held_out_note"]


def test_redundancy():
    assert set(selected(redundancy(), method="fisher", n_features=2)["genes"]) == {"g0", "g1"}
    for method in ("mrmr", "forward"):
        assert selected(redundancy(), method=method, n_features=2)["genes"][1] == "g2"


def test_interaction():
    ranked, wrapped = (selected(interaction(), method=method, n_features=2) for method in ("fisher", "forward"))
    assert (ranked["genes"].tolist(), wrapped["genes"].tolist()) == (["g0", "g2"], ["g0", "g1"])
    assert wrapped["held_out_score"] > 0.98 > 0.85 > ranked["held_out_score"]


@pytest.mark.parametrize(
    ("method", "scoring", "estimator"),
    [
        ("forward", "balanced_accuracy", None),
        ("forward", "f1_macro", None),
        ("backward", "balanced_accuracy", None),
        ("backward", "precision_weighted", None),
        ("forward", "balanced_accuracy", GaussianNB()),
    ],
)
@pytest.mark.filterwarnings("ignore:Precision is ill-defined")
def test_picks_what_sequential_feature_selector_picks(method, scoring, estimator):
    values, labels = cell_types(400, 9)
    options = {"n_features": 4, "scoring": scoring, "estimator": estimator, "held_out": False}
    result = selected(annotated(values, labels, sparse=True), method=method, **options)
    model, shared = estimator or LinearDiscriminantAnalysis(), {"cv": FOLDS, "scoring": scoring}
    peer = SequentialFeatureSelector(model, n_features_to_select=4, direction=method, **shared).fit(values, labels)
    assert sorted(genes := positions(result["genes"])) == peer.get_support(indices=True).tolist()
    assert result["scores"][-1] == pytest.approx(cross_val_score(model, values[:, genes], labels, **shared).mean())
    assert result["sizes"][-1] == 4


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_leave_one_out_equals_refitting(method):
    values, labels = cell_types(50, 8, 3)
    result = selected(annotated(values, labels), method=method, n_features=3, cv="loo")
    genes = positions(result["genes"])
    predicted = cross_val_predict(LinearDiscriminantAnalysis(), values[:, genes], labels, cv=LeaveOneOut())
    assert result["scores"][-1] == pytest.approx(balanced_accuracy_score(labels, predicted))
    assert result["n_held_out_cells"] == 50


def test_donors_are_held_out_whole():
    values, labels = cell_types(400, 300)
    donors = np.arange(400) % 7
    result = selected(annotated(values, labels, donor=donors), n_features=3, groups="donor", cv=GroupKFold(4))
    model, genes = LinearDiscriminantAnalysis(), positions(result["genes"])
    peer = cross_val_score(
        model, values[:, genes], labels, groups=donors, cv=GroupKFold(4), scoring="balanced_accuracy"
    )
    assert result["scores"][-1] == pytest.approx(peer.mean())


def test_mrmr_follows_its_formula():
    values, labels = cell_types()
    result = selected(annotated(values, labels), method="mrmr", n_features=6)
    within = sum((labels == name).sum() * values[labels == name].var(axis=0, dtype=float) for name in set(labels))
    eta, r, taken = np.sqrt(1 - within / len(labels) / values.var(axis=0, dtype=float)), np.corrcoef(values.T), []
    for gene, score in zip(positions(result["genes"]), result["scores"], strict=True):
        merit = eta * (1 - np.abs(r[taken]).max(axis=0, initial=0))
        assert (gene, score) == (merit.argmax(), pytest.approx(merit.max()))
        taken.append(gene)


@pytest.mark.parametrize("method", ["forward", "backward", "mrmr"])
def test_sums_from_one_pass_equal_those_of_loaded_cells(method, monkeypatch):
    """Each class leaves at most one cell of a fold unscored, so only the route differs."""
    adata = annotated(*cell_types(9000, 20), sparse=True)
    exact = selected(adata, method=method, n_features=4)
    monkeypatch.setattr(candidates, "SCORED_CELLS", 8999)
    monkeypatch.setattr(long_tasks, "LARGE_PARTIAL", 0)
    monkeypatch.setattr(long_tasks, "FEWEST_TASKS", 2)
    sampled = selected(adata, method=method, n_features=4)
    assert sampled["genes"].tolist() == exact["genes"].tolist()
    np.testing.assert_allclose(sampled["scores"], exact["scores"], atol=1e-3)
    monkeypatch.setattr(candidates, "SPILL_BELOW", np.inf)
    assert selected(adata, method=method, n_features=4)["scores"].tolist() == sampled["scores"].tolist()


@pytest.mark.parametrize("scoring", ["balanced_accuracy", "accuracy", "f1_macro"])
def test_a_sample_is_weighted_and_reported(scoring, monkeypatch):
    adata = annotated(*cell_types(9000, 40), sparse=True)
    monkeypatch.setattr(candidates, "SCORED_CELLS", 4000)
    result = selected(adata, n_features=3, max_candidates=12, scoring=scoring)
    assert [result[f"n_{name}"] for name in ("cells", "scored_cells", "eligible", "candidates")] == [9000, 4000, 40, 12]
    on_all = sd.tl.cross_validate(adata, "label", scoring=scoring, reselect=False).mean
    assert result["scores"][-1] == pytest.approx(on_all, abs=0.025)


def test_same_result_in_every_form_at_any_worker_count(tmp_path):
    values, labels = cell_types(4500)
    results = []
    for form, workers in zip(FORMS, [1, 2, 3, 1, 2], strict=True):
        with sd.settings.override(workers=workers):
            result = selected(as_form(values, form, tmp_path), labels, n_features=4)
        results.append((result["genes"].tolist(), result["scores"].tolist(), result["held_out_score"]))
    sd.pp.scale(scaled := as_form(values, "csr file", tmp_path))
    result = selected(scaled, labels, n_features=4)
    assert results == [(result["genes"].tolist(), result["scores"].tolist(), result["held_out_score"])] * len(FORMS)


def test_stops_when_the_score_no_longer_improves():
    scores = selected(adata := annotated(*cell_types()))["scores"]
    assert (np.diff(scores) > 0).all()
    assert "stopped_gaining_at" not in adata.uns["select_features"]
    assert selected(adata, n_features=len(scores) + 1)["scores"][-1] <= scores[-1]
    assert adata.uns["select_features"]["stopped_gaining_at"] == len(scores)
    assert len(selected(adata, tol=0.04)["scores"]) == 1 + (np.diff(scores) < 0.04).argmax()
    backward = selected(adata, method="backward")
    assert (np.diff(backward["scores"]) > -1e-9).all()
    assert len(backward["genes"]) + len(backward["removed"]) == 30
    assert selected(adata, method="backward", n_features=2)["stopped_gaining_at"] == len(backward["genes"])


@pytest.mark.parametrize("method", ["f_test", "mutual_info", "forward"])
def test_bands_of_genes_change_nothing(method, monkeypatch, tmp_path):
    """Nor does it matter that the scores of each class lie on disk."""
    results, narrowing = [], {"max_candidates": 8} if method == "forward" else {}
    ranking = "fisher" if method == "forward" else method
    for _ in range(2):
        result = selected(adata := annotated(*cell_types()), method=method, n_features=3, keep=["g20"], **narrowing)
        sd.tl.rank_features(adata, "label", ranking)
        sd.write(adata, tmp_path / "ranked.h5ad", overwrite=True)
        by_class = ad.read_h5ad(tmp_path / "ranked.h5ad").varm[ranking], adata.uns["rank_features"][ranking]["by_class"]
        results.append([result["genes"], result["scores"], result["held_out_confusion"], *by_class])
        monkeypatch.setattr("scdimred.engine.budget.room", lambda beside=0: 20_000)
        monkeypatch.setattr("scdimred.engine.scratch.IN_MEMORY_SHARE", 0)
    assert not isinstance(adata.varm[ranking], np.ndarray)
    for whole, banded in zip(*results, strict=True):
        np.testing.assert_array_equal(whole, banded)


@pytest.mark.parametrize("method", ["panel", "fisher", "mutual_info", "mrmr", "forward", "backward"])
def test_constraints_on_genes(method):
    values, labels = cell_types()
    values[:, 3] += 9 * (labels == "t3")
    values[:, 4] = 1
    adata = annotated(values, labels)
    assert "g3" in selected(adata, method=method, n_features=5)["genes"]
    limits = {"keep": ["g9", "g4"], "exclude": ["g1*", "g0"], "max_expression": 5, "candidates": adata.var_names[:25]}
    genes = set(positions(selected(adata, method=method, n_features=5, **limits)["genes"]))
    assert len(genes) == 5
    assert {4, 9} < genes < {2, *range(4, 10), *range(20, 25)}


@pytest.mark.parametrize("scoring", ["balanced_accuracy", "recall_macro"])
def test_a_class_that_one_fold_cannot_learn(scoring):
    values, labels = cell_types(300, 10, 7)
    labels[0] = "t9"
    result = selected(adata := annotated(values, labels), n_features=3, scoring=scoring)
    expected = sd.tl.cross_validate(adata, "label", scoring=scoring, reselect=False).scores.mean()
    assert result["scores"][-1] == pytest.approx(expected)


def test_a_gene_seen_in_one_cell_changes_nothing():
    values, labels = cell_types(2000, 3)
    values[:, 2] = np.arange(2000) == 5
    scores = selected(annotated(values, labels), n_features=3, keep=["g0", "g1"])["scores"]
    assert scores[2] == pytest.approx(scores[1], abs=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "forwards"}, "Did you mean 'forward'"),
        ({"n_features": 0}, "whole number"),
        ({"n_features": 1, "keep": ["g0", "g1"]}, "keep="),
        ({"method": "fisher", "tol": 0.1}, "applies to"),
        ({"exclude": "g*"}, "No gene"),
        ({"keep": ["gX"]}, "no gene 'gX'"),
        ({"scoring": "f1"}, "positive="),
        ({"estimator": LinearRegression()}, "classifier"),
        ({"random_state": None}, "random_state"),
        ({"cv": 1}, "cv=1"),
        ({"priors": {"t0": 1}}, "each of the 4 classes"),
        ({"estimator": "GaussianNB", "priors": "uniform"}, "default model"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sd.InputError, match=message):
        selected(annotated(*cell_types()), **options)


def test_results_are_written_and_the_selection_repeats_after_reading(tmp_path):
    values, labels = cell_types(200, 6)
    adata = annotated(values, np.char.add(labels, "/x"), donor=np.arange(200) % 6)
    sd.tl.rank_features(adata, "label", "mutual_info")
    selected(adata, method="fisher", n_features=3)
    selected(adata, n_features=2, groups="donor", priors="uniform", exclude=["g1"], scoring="f1", positive="t1/x")
    before = sd.tl.cross_validate(adata, "label", probabilities=True)
    sd.tl.compare(adata, "label", methods=["all", "fisher"], n_features=2)
    sd.pp.drop_correlated(adata)
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "saved.h5ad")
    after = sd.tl.cross_validate(sd.read(tmp_path / "saved.h5ad"), "label")
    assert (after.fold_genes, after.mean) == (before.fold_genes, before.mean)
    assert len(after.recall_by_donor) == 6

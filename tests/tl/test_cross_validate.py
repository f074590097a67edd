import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.model_selection import (
    LeaveOneGroupOut,
    LeaveOneOut,
    ShuffleSplit,
    StratifiedKFold,
    cross_val_predict,
    cross_val_score,
)
from support import FORMS, as_form
from support.planted import annotated, cell_types, four_samples

import scdimred as sd
from scdimred.selection.classifiers import prediction

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
LDA = LinearDiscriminantAnalysis()


@pytest.mark.parametrize("form", FORMS)
def test_equals_scikit_learn(form, tmp_path):
    values, labels = cell_types()
    result = sd.tl.cross_validate(as_form(values, form, tmp_path), labels, probabilities=True)
    np.testing.assert_allclose(
        result.scores, cross_val_score(LDA, values, labels, cv=FOLDS, scoring="balanced_accuracy")
    )
    chances = cross_val_predict(LDA, values, labels, cv=FOLDS, method="predict_proba")
    np.testing.assert_allclose(result.probabilities, chances, atol=1e-4)
    assert (result.confusion.to_numpy() == confusion_matrix(labels, np.unique(labels)[chances.argmax(1)])).all()
    assert result.mean == pytest.approx(balanced_accuracy_score(labels, np.unique(labels)[chances.argmax(1)]))


@pytest.mark.parametrize("scoring", ["accuracy", "f1_macro", "f1_micro", "recall_weighted", "precision_macro"])
def test_scorings_on_an_embedding(scoring):
    values, labels = cell_types()
    adata = annotated(values, labels)
    adata.obsm["X_pca"] = values[:, ::-1] + np.float32(1e4)
    expected = cross_val_score(LDA, adata.obsm["X_pca"][:, :9].astype(float), labels, cv=FOLDS, scoring=scoring)
    np.testing.assert_allclose(sd.tl.cross_validate(adata, "label", n_pcs=9, scoring=scoring).scores, expected)


@pytest.mark.parametrize("priors", [None, [0.2, 0.3, 0.5]])
def test_closed_form_leave_one_out(priors):
    values, labels = cell_types(60, 8, 3)
    result = sd.tl.cross_validate(annotated(values, labels), "label", cv="loo", priors=priors, probabilities=True)
    model = LinearDiscriminantAnalysis(priors=priors)
    chances = cross_val_predict(model, values.astype(float), labels, cv=LeaveOneOut(), method="predict_proba")
    np.testing.assert_allclose(result.probabilities, chances, atol=1e-4)
    predicted = np.unique(labels)[chances.argmax(axis=1)]
    assert (result.scores == (predicted == labels)).all()
    assert result.mean == pytest.approx(balanced_accuracy_score(labels, predicted))


@pytest.mark.parametrize("cv", [5, "loo"])
def test_a_class_of_one_cell_is_never_predicted_for_itself(cv):
    values, labels = cell_types(100, 5)
    labels[0], values[0] = "t9", 20
    assert sd.tl.cross_validate(annotated(values, labels), "label", cv=cv).recall["t9"] == 0


@pytest.mark.parametrize("sums_bytes", [2**28, 0])
def test_leave_one_donor_out(sums_bytes, monkeypatch):
    monkeypatch.setattr(prediction, "SUMS_BYTES", sums_bytes)
    values, labels = cell_types()
    donors = np.arange(300) % 12
    result = sd.tl.cross_validate(annotated(values, labels, donor=donors), "label", groups="donor", cv="loo")
    right = cross_val_predict(LDA, values, labels, groups=donors, cv=LeaveOneGroupOut()) == labels
    np.testing.assert_allclose(result.recall_by_donor, np.bincount(donors, right) / 25)


def test_folds_summed_in_several_passes_give_the_same_bits(monkeypatch):
    values, labels = np.random.default_rng(0).random((200, 8)), np.arange(200) % 3
    together = sd.tl.cross_validate(annotated(values, labels), "label", probabilities=True)
    monkeypatch.setattr("scdimred.stats.bands.SHARE", 0)
    apart = sd.tl.cross_validate(annotated(values, labels), "label", probabilities=True)
    np.testing.assert_array_equal(apart.probabilities, together.probabilities)


def test_priors_trade_precision_for_recall():
    adata = annotated(*cell_types(1000, 4, 2))
    plain, wary = (
        sd.tl.cross_validate(adata, "label", positive="t1", priors=p).report for p in (None, {"t1": 9, "t0": 1})
    )
    assert wary.recall > plain.recall + 0.2
    assert wary.precision < plain.precision


def test_an_estimator_by_name():
    values, labels = cell_types()
    estimator = {"name": "LogisticRegression", "fit_intercept": False}
    result = sd.tl.cross_validate(annotated(values, labels), "label", estimator=estimator, probabilities=True)
    expected = cross_val_predict(
        LogisticRegression(fit_intercept=False), values, labels, cv=FOLDS, method="predict_proba"
    )
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-3)


def test_more_genes_than_rows_get_the_diagonal_model():
    values, labels = cell_types(24, 60, 2)
    result = sd.tl.cross_validate(annotated(values, labels), "label", cv="loo", probabilities=True)
    assert result.model == "diagonal LDA"
    parts = [values[1:][labels[1:] == name].astype(float) for name in ("t0", "t1")]
    variance = sum(len(part) * part.var(axis=0) for part in parts) / 23 + 1e-6 * values.var(axis=0) + 1e-30
    odds = [len(part) * np.exp(-((values[0] - part.mean(axis=0)) ** 2 / variance).sum() / 2) for part in parts]
    np.testing.assert_allclose(result.probabilities[0], odds / np.sum(odds), rtol=1e-4)


def test_panels_larger_than_the_rows_support_get_it_too():
    adata = annotated(*cell_types(24, 60, 2))
    sd.tl.select_features(adata, "label", "fisher", n_features=30)
    assert adata.uns["select_features"]["held_out_model"] == "diagonal LDA"
    assert sd.tl.cross_validate(adata, "label").model == "diagonal LDA"
    table = sd.tl.compare(adata, "label", methods="fisher", n_features=[30, 3])
    assert table["model"].tolist() == ["LDA", "diagonal LDA"]


def test_unlabelled_cells_have_no_probabilities():
    values, labels = cell_types()
    labels = np.where(np.arange(300) % 10, labels, "unknown")
    result = sd.tl.cross_validate(annotated(values, labels), "label", probabilities=True, cv=np.arange(300) % 3)
    assert (np.isnan(result.probabilities).all(axis=1) == (labels == "unknown")).all()
    assert (len(result.scores), result.confusion.to_numpy().sum()) == (3, 270)


def test_four_samples():
    assert sd.tl.cross_validate(four_samples(), "Cancer", genes=["G4"]).mean == 1


def test_splits_that_are_not_folds_are_refused():
    with pytest.raises(sd.InputError, match="exactly once"):
        sd.tl.cross_validate(annotated(*cell_types()), "label", cv=ShuffleSplit(random_state=0))


def test_compare_agrees_with_the_single_steps():
    values, labels = cell_types(600, 80)
    adata = annotated(values, labels, sparse=True)
    table = sd.tl.compare(adata, "label", n_features=[3, 8]).set_index(["method", "dimensions"])
    assert len(table) == 23
    assert table.notna().all(axis=None)
    assert (table.loc["all", "model"].item(), table.loc[("fisher", 3), "bytes"]) == ("diagonal LDA", 600 * 3 * 4)
    everything = sd.tl.cross_validate(adata, "label", diagonal=True).report
    assert table.loc["all", "balanced_accuracy"].item() == everything.balanced_accuracy
    for method in ("panel", "mutual_info", "mrmr", "forward"):
        sd.tl.select_features(adata, "label", method, n_features=3)
        assert table.loc[(method, 3), "balanced_accuracy"] == adata.uns["select_features"]["held_out_score"]
        assert table.loc[(method, 3), "accuracy"] == sd.tl.cross_validate(adata, "label").report.accuracy
    for column in ("balanced_accuracy", "adjusted_rand_index"):
        assert table.loc[("pca", 8), column] > table.loc[("forward", 8), column] > table.loc[("random", 8), column]

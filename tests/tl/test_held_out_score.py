"""One score for one job, with its interval and its permutation test."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict, cross_val_score
from support.planted import annotated, cell_types, noise

import scdimred as sd
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.source import array_source
from scdimred.selection.evaluation import uncertainty
from scdimred.selection.splits import Cells

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


@pytest.mark.parametrize("method", ["panel", "forward", "fisher"])
@pytest.mark.parametrize("job", [{}, {"cv": 3, "scoring": "roc_auc"}, {"groups": "donor", "cv": "loo"}])
def test_select_features_and_cross_validate_agree(method, job):
    adata = annotated(*cell_types(1200, 12), donor=np.arange(1200) % 4)
    sd.tl.select_features(adata, "label", method, n_features=3, **job)
    record, again = adata.uns["select_features"], sd.tl.cross_validate(adata, "label", **job)
    assert (record["held_out_score"], *record["held_out_interval"]) == (again.mean, *again.interval)
    assert again.interval[0] < again.mean < again.interval[1]
    assert record["n_held_out_cells"] == 1200


@pytest.mark.parametrize(("n_classes", "name"), [(2, "roc_auc"), (4, "roc_auc_ovr")])
def test_roc_auc_equals_scikit_learn(n_classes, name):
    values, labels = cell_types(300, 6, n_classes)
    model, result = (
        LinearDiscriminantAnalysis(),
        sd.tl.cross_validate(annotated(values, labels), "label", scoring="roc_auc"),
    )
    np.testing.assert_allclose(result.scores, cross_val_score(model, values, labels, cv=FOLDS, scoring=name))
    chances = cross_val_predict(model, values, labels, cv=FOLDS, method="predict_proba")
    expected = roc_auc_score(pd.get_dummies(labels), chances)
    assert (result.mean, result.probabilities) == (pytest.approx(expected, abs=1e-4), None)
    assert sd.metrics.roc_auc(labels, chances) == pytest.approx(expected)
    assert sd.metrics.roc_auc(labels, pd.DataFrame(chances, columns=np.unique(labels)).iloc[:, ::-1]) == pytest.approx(
        expected
    )
    tied = chances[:, 1].round(1)
    assert sd.metrics.roc_auc(labels, tied, "t1") == pytest.approx(roc_auc_score(labels == "t1", tied))
    with pytest.raises(sd.InputError, match="positive="):
        sd.metrics.roc_auc(labels, tied)


def test_the_interval_of_an_accuracy_is_wilsons(monkeypatch):
    monkeypatch.setattr(uncertainty, "SHARED_TRAINING", 1)
    result = sd.tl.cross_validate(annotated(*cell_types(200, 5)), "label", scoring="accuracy")
    expected = binomtest(round(200 * result.mean), 200).proportion_ci(method="wilson")
    np.testing.assert_allclose(result.interval, expected, atol=2e-3)


@pytest.mark.parametrize("scoring", ["balanced_accuracy", "roc_auc"])
def test_intervals_count_donors_and_cover_chance(scoring):
    covered, donors = [], np.arange(240) // 20
    for seed in range(20):
        rng = np.random.default_rng(seed)
        adata = annotated(rng.normal(size=(12, 3))[donors] + rng.normal(0, 0.3, (240, 3)), donors % 2)
        low, high = sd.tl.cross_validate(adata, "label", groups=donors, scoring=scoring).interval
        covered.append(low <= 0.5 <= high)
    assert np.mean(covered) >= 0.8


def test_a_perfect_score_on_few_samples_is_not_certain():
    labels = np.arange(12) % 2
    result = sd.tl.cross_validate(annotated(np.c_[9.0 * labels + np.arange(12) / 9], labels), "label")
    assert result.mean == result.interval[1] == 1
    assert result.interval[0] < 0.8


def test_the_permutation_test_repeats_the_selection():
    adata = noise(0, 40, 300)
    sd.tl.select_features(adata, "label", n_features=5, n_permutations=99)
    assert adata.uns["select_features"]["held_out_pvalue"] > 0.05
    adata.X[:, :10] += 1.5 * adata.obs[["label"]].to_numpy()
    sd.tl.select_features(adata, "label", n_features=5, held_out=False)
    assert sd.tl.cross_validate(adata, "label", n_permutations=19).pvalue == 0.05
    assert abs(adata.uns["cross_validate"]["shuffled_scores"].mean() - 0.5) < 0.08


def test_p_values_that_stop_early_are_valid():
    rng, cells = np.random.default_rng(0), Cells.of(Matrix.of(array_source("x", np.zeros((4, 1)))), np.arange(4) % 2)
    tests = [uncertainty.permutation_test(cells, rng.random(), lambda _: rng.random(), 99, 0) for _ in range(600)]
    pvalues = np.array([pvalue for pvalue, _ in tests])
    np.testing.assert_allclose([(pvalues <= level).mean() for level in (0.05, 0.2, 0.5)], [0.05, 0.2, 0.5], rtol=0.3)
    assert np.mean([len(scores) for _, scores in tests]) < 40


def test_whole_donors_are_shuffled():
    donors = np.arange(120) // 10
    matrix, rng = Matrix.of(array_source("x", np.zeros((120, 1)))), np.random.default_rng(0)
    for labels in (donors % 3, np.arange(120) % 2):  # one class a donor, and both classes in each
        new = uncertainty.shuffled(Cells.of(matrix, labels, donors), rng).classes.codes
        assert (new != labels).any()
        assert (pd.Series(new).groupby([donors, labels]).nunique() == 1).all()
        assert np.bincount(new).tolist() == np.bincount(labels).tolist()

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

import scdimred as sd

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


@pytest.mark.parametrize("seed", range(8))
def test_every_score_equals_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    true, predicted = rng.choice(list("bcde"), 40, p=[0.5, 0.3, 0.15, 0.05]), rng.choice(list("abcd"), 40)
    report = sd.metrics.classification_report(true, predicted)
    assert (report.confusion.to_numpy() == reference.confusion_matrix(true, predicted)).all()
    assert report.accuracy == pytest.approx(reference.accuracy_score(true, predicted))
    assert report.balanced_accuracy == pytest.approx(reference.balanced_accuracy_score(true, predicted))
    expected = reference.precision_recall_fscore_support(true, predicted, average=None, zero_division=0)
    np.testing.assert_allclose(report.classes[["precision", "recall", "f1", "support"]].T, expected)
    for average, row in report.averages.iterrows():
        expected = reference.precision_recall_fscore_support(true, predicted, average=average, zero_division=0)
        np.testing.assert_allclose(row, expected[:3])


def test_two_classes_with_a_positive_label():
    true, predicted = ["yes"] * 4 + ["no"] * 6, ["yes"] * 3 + ["no"] * 5 + ["yes"] * 2
    report = sd.metrics.classification_report(true, predicted, positive="yes")
    assert (report.precision, report.recall, report.f1) == pytest.approx((3 / 5, 3 / 4, 2 / 3))
    assert report.classes.loc["yes", "specificity"] == pytest.approx(4 / 6)
    assert report.confusion.loc["no", "yes"] == 2
    with pytest.raises(sd.InputError, match="Did you mean 'yes'"):
        sd.metrics.classification_report(true, predicted, positive="Yes")


def test_missing_labels_are_left_out_and_categories_keep_their_order():
    true = pd.Categorical(["z", "z", "a", None], ["z", "a"])
    report = sd.metrics.classification_report(true, ["z", "z", "a", "a"])
    assert (report.accuracy, report.n_left_out, list(report.confusion.index)) == (1, 1, ["z", "a"])


def test_clusters_are_not_taken_for_classes():
    with pytest.raises(sd.InputError, match="no label in common"):
        sd.metrics.classification_report(list("aabb"), list("0011"))

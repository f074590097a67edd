"""The held-out curve of a panel against plain markers."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score
from support.planted import annotated, cell_types

import scdimred as sd


def test_the_curve_equals_scipys_markers_and_scikit_learns_classifier():
    adata, folds = annotated(*cell_types()), np.arange(300) % 3
    values, labels, model = np.asarray(adata.X, float), adata.obs["label"].to_numpy(), LinearDiscriminantAnalysis()
    options = {"method": "fisher", "n_features": 6, "cv": folds, "estimator": model, "exclude": adata.var_names[:1]}
    sd.tl.select_features(adata, "label", curve=True, **options)
    record, predicted = adata.uns["select_features"], np.empty((6, 300), object)
    for fold in range(3):
        x, y = values[folds != fold], labels[folds != fold]
        t = [ttest_ind(x[y == name, 1:], x[y != name, 1:], equal_var=False).statistic for name in record["classes"]]
        markers = 1 + pd.unique(np.argsort(-np.array(t)).T.ravel())
        for size in range(1, 7):
            genes = markers[:size]
            predicted[size - 1, folds == fold] = model.fit(x[:, genes], y).predict(values[folds == fold][:, genes])
    assert record["curve"]["genes"].tolist() == [1, 2, 3, 4, 5, 6]
    assert record["curve"]["markers"].tolist() == pytest.approx([balanced_accuracy_score(labels, p) for p in predicted])


@pytest.mark.parametrize("method", ["panel", "forward", "backward"])
def test_the_curve_ends_at_the_one_score_and_changes_nothing(method):
    with_curve, without = annotated(*cell_types()), annotated(*cell_types())
    sd.tl.select_features(with_curve, "label", method, n_features=4, curve=True)
    sd.tl.select_features(without, "label", method, n_features=4)
    record = without.uns["select_features"]
    assert "curve" not in record and list(record["genes"]) == list(with_curve.uns["select_features"]["genes"])
    assert with_curve.uns["select_features"]["curve"]["panel"].iloc[-1] == record["held_out_score"]
    assert sd.pl.selection_curve(with_curve, show=False).lines[0].get_ydata()[-1] == record["held_out_score"]

"""The estimators behave as scikit-learn expects, on lazy X too."""

import pickle
import re
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from support import dense
from support.cell_types import typed_cells

import scdimred as sd
from scdimred.adapter.lazy.array import LazyArray, matrix_in
from scdimred.estimators import (
    PCA,
    Leiden,
    LogNormalize,
    PanelSelector,
    RankSelector,
    SequentialSelector,
    VarianceFilter,
)

CELLS = typed_cells(240)
X, Y = CELLS.X, CELLS.obs["type"]
LOGGED = LogNormalize().fit_transform(X)
FRAME = pd.DataFrame(LOGGED.toarray(), CELLS.obs_names, CELLS.var_names)
DONORS = np.arange(240) % 6
# Checks that scikit-learn applies to its own estimators, beyond those of check_estimator.
TRANSFORMER_CHECKS = [
    "check_transformer_get_feature_names_out",
    "check_transformer_get_feature_names_out_pandas",
    "check_get_feature_names_out_error",
    "check_set_output_transform",
    "check_set_output_transform_pandas",
    "check_global_output_transform_pandas",
]


@pytest.fixture
def lazy(tmp_path):
    CELLS.write_h5ad(tmp_path / "cells.h5ad")
    return sd.read(tmp_path / "cells.h5ad").X


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sd.estimators.__all__)
def test_every_check_of_scikit_learn_passes(name):
    estimator = getattr(sd.estimators, name)()
    results = estimator_checks.check_estimator(estimator)
    # scikit-learn skips that one for every estimator, unless SciPy was started in its array API mode.
    assert {each["check_name"] for each in results if each["status"] != "passed"} <= {"check_array_api_input"}
    for check in ["check_dataframe_column_names_consistency", *TRANSFORMER_CHECKS * hasattr(estimator, "transform")]:
        getattr(estimator_checks, check)(name, estimator)


def test_a_grid_search_with_two_jobs_gives_the_same_on_lazy_x(lazy):
    steps = [LogNormalize(), VarianceFilter(), RankSelector(80), PanelSelector(20), SequentialSelector(n_features=8)]
    pipeline = make_pipeline(*steps, PCA(3), Leiden())
    grid = {"leiden__resolution": [0.3, 8.0]}
    search = GridSearchCV(pipeline, grid, scoring="adjusted_rand_score", cv=2, error_score="raise")
    in_memory, from_file = clone(search).fit(X, Y), search.set_params(n_jobs=2).fit(lazy, Y)
    np.testing.assert_allclose(from_file.cv_results_["mean_test_score"], in_memory.cv_results_["mean_test_score"])
    assert from_file.best_params_ == {"leiden__resolution": 0.3} and from_file.best_score_ > 0.7
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(from_file)).predict(lazy), in_memory.predict(X))


def test_lazy_x_is_never_loaded(lazy, monkeypatch):
    for method in ("compute", "__array__"):
        monkeypatch.setattr(LazyArray, method, lambda *_, **__: pytest.fail("X was loaded"))
    train, test, y_train, y_test = train_test_split(lazy, Y, random_state=0)
    selecting = make_pipeline(LogNormalize(), VarianceFilter(), RankSelector(80), PanelSelector(20))
    for array in (
        train,
        selecting.fit_transform(train, y_train),
        pickle.loads(pickle.dumps(selecting.transform(test))),
    ):
        assert isinstance(array, LazyArray) and not matrix_in(array).source.bound_to_process
    assert make_pipeline(selecting, PCA(5), LogisticRegression()).fit(train, y_train).score(test, y_test) > 0.9
    assert make_pipeline(LogNormalize(), Leiden()).fit(lazy)[-1].n_clusters_ == 4


@pytest.mark.parametrize("selector", [SequentialSelector(n_features=4, cv=3), PanelSelector(8)], ids=repr)
def test_groups_arrive_by_fit_parameters_and_by_routing(selector):
    pipeline = make_pipeline(clone(selector), LogisticRegression())
    train = next(GroupKFold(2).split(LOGGED, Y, DONORS))[0]
    cells, labels = LOGGED[train], Y.iloc[train]
    expected = clone(selector).fit(cells, labels, DONORS[train]).scores_
    assert not np.array_equal(expected, clone(selector).fit(cells, labels).scores_)
    pipeline.fit(cells, labels, **{f"{pipeline.steps[0][0]}__groups": DONORS[train]})
    np.testing.assert_array_equal(pipeline[0].scores_, expected)
    with sklearn.config_context(enable_metadata_routing=True):
        found = cross_validate(pipeline, LOGGED, Y, cv=GroupKFold(2), params={"groups": DONORS}, return_estimator=True)
    np.testing.assert_array_equal(found["estimator"][0][0].scores_, expected)


def test_names_pass_through_a_pipeline(lazy):
    counts = pd.DataFrame(X.toarray(), CELLS.obs_names, CELLS.var_names)
    panel = PanelSelector(6, keep=["g599"], exclude=["g1*"])
    chosen = (
        make_pipeline(LogNormalize(), VarianceFilter(), panel).set_output(transform="pandas").fit_transform(counts, Y)
    )
    assert chosen.shape == (240, 6) and "g599" in chosen and not chosen.columns.str.startswith("g1").any()
    pd.testing.assert_frame_equal(chosen, FRAME[chosen.columns], check_column_type=False)

    pipeline = make_pipeline(LogNormalize(), RankSelector(5)).set_output(transform="default").fit(lazy, Y)
    names = pipeline.get_feature_names_out(CELLS.var_names)
    np.testing.assert_allclose(dense(pipeline.transform(lazy)), FRAME[names], rtol=1e-6)
    frame = pipeline[-1].set_output(transform="pandas").transform(pipeline[0].transform(lazy))
    np.testing.assert_allclose(frame, FRAME[names], rtol=1e-6)


def with_value(value):
    changed = X.copy()
    changed.data[X.indptr[200]] = value
    return changed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LogNormalize().fit(CELLS), "Pass adata.X"),
        (lambda: LogNormalize().fit(LOGGED), "already logged"),
        (lambda: LogNormalize().fit(X).transform(with_value(-1)), "Negative values"),
        (lambda: LogNormalize().fit(X).transform(with_value(np.nan)), "NaN at row 200"),
        (lambda: LogNormalize("median").fit(X), "target_sum='median' must be a number"),
        (lambda: VarianceFilter(1e9).fit(X), "The largest variance is"),
        (lambda: VarianceFilter(flavor="seurat").fit(X), "after LogNormalize"),
        (lambda: VarianceFilter(flavor="seurat_v3").fit(LOGGED), "before LogNormalize"),
        (lambda: RankSelector().fit(X, Y[:5]), "240 samples, but y has 5"),
        (lambda: RankSelector().fit(X, Y.where(Y != "a")), "y is NaN or None"),
        (lambda: RankSelector().fit(X, np.linspace(0, 1, 240)), "continuous"),
        (lambda: RankSelector().fit(X, np.ones(240)), "^y.* only one class"),
        (lambda: SequentialSelector(direction="up").fit(X, Y), "direction='up'"),
        (lambda: SequentialSelector().fit(X, Y, groups=[1, 2]), "groups has 2"),
        (lambda: PanelSelector(keep=["g1"]).fit(X, Y), "only where X is a DataFrame"),
        (lambda: PanelSelector(keep=[600]).fit(X, Y), "positions from 0 to 599"),
        (lambda: PanelSelector(keep=["g1x"]).fit(FRAME, Y), "no gene 'g1x'"),
        (lambda: PanelSelector().fit(X), "Put LogNormalize first"),
        (lambda: PCA(500).fit(X), "n_components=500 is more than the limit of 239"),
        (lambda: PCA(2, max_value=10).fit(X), "needs scale=True"),
        (lambda: PCA(2, svd_solver="randomized").fit(X).partial_fit(X), "svd_solver='incremental'"),
        (lambda: PCA(2).fit(X).inverse_transform(np.ones((1, 3))), "has 2 components"),
        (lambda: Leiden("high").fit(X), "resolution='high'"),
        (lambda: Leiden(n_pcs=500).fit(X), "n_pcs=500"),
    ],
)
def test_errors_are_value_errors_in_the_terms_of_the_estimator(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_lazy_x_of_another_shape_is_refused(lazy):
    with pytest.raises(ValueError, match="X has 10 features, but VarianceFilter is expecting 600"):
        VarianceFilter().fit(lazy).transform(lazy[:, :10])
    with pytest.raises(ValueError, match="2 or more samples"):
        PCA().fit(lazy[:1])


def test_a_file_that_is_stored_by_gene_reaches_the_workers(tmp_path):
    ad.AnnData(sp.csc_matrix(X)).write_h5ad(tmp_path / "by_gene.h5ad")
    pipeline = make_pipeline(LogNormalize(), PCA(5), LogisticRegression())
    found = cross_validate(pipeline, sd.read(tmp_path / "by_gene.h5ad").X, Y, cv=2, n_jobs=2, error_score="raise")
    assert found["test_score"].min() > 0.95


def test_the_page_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CELLS.obs.assign(cell_type=Y, donor=DONORS).pipe(lambda obs: ad.AnnData(X, obs, CELLS.var)).write_h5ad("cells.h5ad")
    page, names = (Path(__file__).parents[2] / "docs/scikit-learn.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert names["search"].best_score_ > 0.9 and len(names["genes"]) in (10, 25)
    assert adjusted_rand_score(Y, names["clusters"]) > 0.9
    assert names["pca"].n_samples_seen_ == 240

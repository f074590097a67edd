import json
import logging
import tracemalloc
from fractions import Fraction
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn import metrics as reference

from scdimred import InputError, metrics
from scdimred.metrics.agreement import table_scores
from scdimred.metrics.labels import Contingency, contingency


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(-1, 3), st.sampled_from("wxyz")), min_size=1, max_size=25))
def test_scores_equal_scikit_learn_and_counted_pairs(cells):
    true, predicted = map(list, zip(*cells, strict=True))
    together = [(p[0] == q[0], p[1] == q[1]) for p, q in combinations(cells, 2)]
    kinds = [(True, True), (True, False), (False, True), (False, False)]
    assert list(metrics.pair_confusion(true, predicted)) == [together.count(kind) for kind in kinds]
    for ours, theirs in [
        (metrics.rand_index, reference.rand_score),
        (metrics.adjusted_rand_index, reference.adjusted_rand_score),
        (metrics.normalized_mutual_info, reference.normalized_mutual_info_score),
    ]:
        assert ours(true, predicted) == pytest.approx(theirs(true, predicted), abs=1e-12)


def test_products_of_pair_counts_pass_int64():
    i = np.arange(400_000)
    scores = json.loads(json.dumps(metrics.clustering_scores(i % 2, i % 8 > 2)))
    assert scores["rand_index"] == pytest.approx(0.5312488281, abs=1e-10)
    assert scores["adjusted_rand_index"] == pytest.approx(0.0624978027, abs=1e-10)


def test_exact_at_ten_billion_cells():
    unit = 10**9
    names = pd.Index(["a", "b"])
    scores = table_scores(Contingency(sparse.csr_array(np.array([[6, 1], [0, 3]]) * unit), names, names))
    both, true, predicted, total = (
        sum(comb(size * unit, 2) for size in sizes) for sizes in ([6, 1, 3], [7, 3], [6, 4], [10])
    )
    chance = Fraction(true * predicted, total)
    assert sum(scores["pair_confusion"].values()) == total
    assert scores["adjusted_rand_index"] == float((both - chance) / (Fraction(true + predicted, 2) - chance))


@pytest.mark.parametrize("dtype", [object, "category", "string"])
@pytest.mark.parametrize("absent", [[None, np.nan], ["Unknown", "unknown"], [None, "UNKNOWN"]])
def test_unlabelled_cells_are_left_out_and_counted(dtype, absent, caplog):
    true, predicted = pd.Series([*"aabb", *absent], dtype=dtype), [0, 0, 1, 1, 0, 1]
    with caplog.at_level(logging.INFO, "scdimred"):
        assert metrics.adjusted_rand_index(true, predicted) == 1.0
    assert "Left out 2 of 6" in caplog.text
    pairs = metrics.pair_confusion(predicted, true)
    assert (pairs.n_cells, pairs.n_left_out) == (4, 2)


def test_ignore_labels_is_the_callers_choice():
    true, predicted = [*"aabb", "unknown", "unknown"], [0, 0, 1, 1, 0, -1]
    left_out = [metrics.pair_confusion(true, predicted, ignored).n_left_out for ignored in (None, "A", [-1, "b"])]
    assert left_out == [0, 2, 3]


def test_table_names_only_labels_that_have_cells():
    table = contingency(pd.Categorical([*"bba", "unknown"], [*"cba", "unknown"]), [2.0, 1.0, 1.0, 7.0])
    assert (list(table.true_names), list(table.predicted_names)) == (["b", "a"], [1, 2])
    assert table.counts.toarray().tolist() == [[1, 1], [1, 0]]


def test_series_are_matched_by_name():
    true = pd.Series([*"aabb"], index=[*"wxyz"])
    assert metrics.rand_index(true, true[[*"wyxz"]]) == 1.0
    for other in (true.reset_index(drop=True), true[:3], true[[*"wwxy"]]):
        with pytest.raises(InputError, match="same cells"):
            metrics.rand_index(true, other)


@pytest.mark.parametrize(
    ("true", "message"),
    [
        (pd.Series(np.linspace(0, 1, 4), name="score"), "'score' holds continuous"),
        (np.linspace(0, 1, 4).astype(object), "continuous"),
        ([0, 1], "2 labels"),
        ("cell_type", "one label for each cell"),
        (np.eye(4), "one label for each cell"),
        ([None] * 4, "No cell has both"),
    ],
)
def test_refusals(true, message):
    with pytest.raises(InputError, match=message):
        metrics.rand_index(true, [0, 0, 1, 1])


def test_memory_stays_near_the_size_of_the_codes():
    codes = np.tile(np.arange(4, dtype=np.int8), 4_000_000)
    true = pd.Categorical.from_codes(codes, ["a", "b", "c", "unknown"])
    tracemalloc.start()
    pairs = metrics.pair_confusion(true, codes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (pairs.a, pairs.n_left_out) == (3 * comb(4_000_000, 2), 4_000_000)
    assert peak < 4 * len(codes)


def test_every_cell_in_a_class_of_its_own():
    cells = np.arange(200_000)
    assert list(metrics.pair_confusion(cells, cells // 2))[:3] == [0, 0, 100_000]

"""Nothing that uses labels is scored on the cells it was fitted on."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import LeaveOneOut, StratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from support.planted import annotated, cell_types, noise

import scdimred as sd
from scdimred.selection.panel import sample
from scdimred.selection.searches import candidates


def test_shuffled_labels_score_at_chance():
    scores = []
    for seed in range(10):
        adata = noise(seed, n_genes=1000)
        sd.tl.select_features(adata, "label", "f_test", n_features=20)
        naive, repeated = (sd.tl.cross_validate(adata, "label", reselect=again).mean for again in (False, True))
        sd.tl.select_features(adata, "label", "forward", n_features=4, max_candidates=30)
        table = sd.tl.compare(adata, "label", methods=["all", "mutual_info", "mrmr"], n_features=10)
        scores.append([naive, repeated, adata.uns["select_features"]["held_out_score"], *table["balanced_accuracy"]])
    naive, *honest = np.mean(scores, axis=0)
    assert naive > 0.75
    np.testing.assert_allclose(honest, 0.5, atol=0.05)


@pytest.mark.parametrize("scored_cells", [2**15, 200])
@pytest.mark.parametrize("method", ["f_test", "mutual_info", "mrmr", "forward", "backward", "panel"])
def test_a_fold_has_no_say_in_its_genes(method, scored_cells, monkeypatch):
    """Fold 0 gets other labels, and a gene that gives them away."""
    monkeypatch.setattr(candidates, "SCORED_CELLS", scored_cells)
    monkeypatch.setattr(sample, "MOST_CELLS", scored_cells)
    values, labels = cell_types(400, 60)
    folds, chosen = np.arange(400) % 5, []
    narrowing = {} if method in ("f_test", "mutual_info") else {"max_candidates": 10}
    for _ in range(2):
        adata = annotated(values, labels)
        sd.tl.select_features(adata, "label", method, n_features=4, max_expression=2, held_out=False, **narrowing)
        chosen.append(sd.tl.cross_validate(adata, "label", cv=folds).fold_genes)
        labels[folds == 0] = np.random.default_rng(0).permutation(labels[folds == 0])
        values[folds == 0] = 5 * (labels[folds == 0, None] == "t0")
    assert chosen[0][0] == chosen[1][0]
    assert chosen[0][1:] != chosen[1][1:]


@pytest.mark.parametrize("cv", [StratifiedKFold(5, shuffle=True, random_state=0), StratifiedKFold(2), LeaveOneOut()])
def test_repeating_the_selection_equals_a_pipeline(cv):
    adata = noise(0, 40, 200)
    model = make_pipeline(SelectKBest(k=5), LinearDiscriminantAnalysis())
    expected = cross_val_score(model, adata.X, adata.obs["label"], cv=cv)
    sd.tl.rank_features(adata, "label", "f_test")
    top = adata.var.nlargest(5, "f_test").index
    np.testing.assert_allclose(
        sd.tl.cross_validate(adata, "label", genes=top, cv=cv, scoring="accuracy").scores, expected
    )
    sd.tl.select_features(adata, "label", "f_test", n_features=5)
    renamed = np.where(adata.obs["label"], "no", "yes")
    np.testing.assert_allclose(sd.tl.cross_validate(adata, renamed, cv=cv, scoring="accuracy").scores, expected)


def test_genes_selected_with_other_labels_are_fixed():
    sd.tl.select_features(adata := noise(0, 60, 50), "label", "fisher", n_features=5)
    assert sd.tl.cross_validate(adata, np.arange(60) % 2).fold_genes is None
    assert sd.tl.cross_validate(adata[:50].copy(), "label").fold_genes is not None


def test_selections_that_cannot_be_repeated_are_refused():
    sd.tl.select_features(adata := noise(0, 60, 50), "label", "forward", n_features=5)
    panel, cut = adata.uns["select_features"]["genes"], adata[:, adata.var["selected"]].copy()
    assert {len(genes) for genes in sd.tl.cross_validate(adata, "label", genes=panel[:2]).fold_genes} == {2}
    sd.pp.pca(adata, 2, mask_var="selected")
    for call in (
        lambda: sd.tl.cross_validate(adata, "label", genes=panel[1:]),
        lambda: sd.tl.cross_validate(adata, "label", use_rep="X_pca"),
        lambda: sd.tl.cross_validate(cut, "label"),
        lambda: sd.tl.compare(cut, "label"),
    ):
        with pytest.raises(sd.InputError, match="same labels"):
            call()


def test_narrowing_by_the_same_labels_leaves_no_held_out_score():
    sd.tl.rank_features(adata := noise(0, 60, 50), "label", "fisher")
    top = adata.var.nlargest(10, "fisher").index
    cut, thinned = adata[:, top].copy(), adata.copy()
    sd.pp.drop_correlated(thinned, 0.2, by="fisher")
    for data, options in ((adata, {"candidates": top}), (cut, {}), (thinned, {})):
        sd.tl.select_features(data, "label", n_features=2, **options)
        assert "held_out_score" not in data.uns["select_features"]
        with pytest.raises(sd.InputError, match="already narrowed"):
            sd.tl.cross_validate(data, "label")


def test_a_second_selection_does_not_hide_the_first():
    sd.tl.select_features(adata := noise(0, 60, 50), "label", "mrmr", n_features=10)
    first, cut = adata.uns["select_features"]["genes"], adata[:, adata.var["selected"]].copy()
    for data, options in ((cut, {}), (adata, {"candidates": "selected"})):
        for _ in range(2):
            sd.tl.select_features(data, "label", n_features=2, **options)
            assert "held_out_score" not in data.uns["select_features"]
        with pytest.raises(sd.InputError, match="already narrowed"):
            sd.tl.cross_validate(data, "label")
    assert sd.tl.cross_validate(adata, "label", genes=first).fold_genes is not None


def test_filters_without_labels_are_no_leak():
    adata = noise(0, 60, 50)
    adata.X[:, :5] = 0
    sd.tl.rank_features(adata, "label", "fisher")
    sd.pp.variance_threshold(adata)
    for size in (3, 2):
        sd.tl.select_features(adata, "label", n_features=size, candidates=["g7", "g8", "g9"])
        assert "held_out_score" in adata.uns["select_features"]


def test_an_estimator_is_repeated_or_asked_for():
    class Own(GaussianNB):
        pass

    sd.tl.select_features(adata := noise(0, 40, 3), "label", n_features=1, estimator=GaussianNB(), held_out=False)
    repeated = sd.tl.cross_validate(adata, "label").fold_genes
    sd.tl.select_features(adata, "label", n_features=1, estimator=Own(), held_out=False)
    with pytest.raises(sd.InputError, match="same estimator"):
        sd.tl.cross_validate(adata, "label")
    assert sd.tl.cross_validate(adata, "label", estimator=Own()).fold_genes == repeated


def patients():
    """Each donor is easy to recognise, and the diagnosis has nothing to do with expression."""
    rng, donors = np.random.default_rng(0), np.arange(1200) // 20
    values = rng.normal(size=(60, 60))[donors] + rng.normal(0, 0.3, (1200, 60))
    return annotated(values, donors % 2, donor_id=donors)


@pytest.mark.parametrize("step", [sd.tl.select_features, sd.tl.cross_validate, sd.tl.compare])
def test_labels_constant_within_donors_are_never_split_by_cell(step):
    with pytest.raises(sd.InputError, match="groups='donor_id'"):
        step(patients(), "label")
    with pytest.raises(sd.InputError, match="one donor in different folds"):
        step(patients(), "label", groups="donor_id", cv=np.arange(1200) % 5)


def test_donors_apply_to_every_split():
    adata = patients()
    assert sd.tl.cross_validate(adata, "label", groups=False).mean > 0.9
    sd.tl.select_features(adata, "label", n_features=10, groups="donor_id")
    repeated = sd.tl.cross_validate(adata, "label")
    table = sd.tl.compare(adata, "label", groups="donor_id", methods=["all", "fisher", "pca"], n_features=30)
    assert max(adata.uns["select_features"]["held_out_score"], repeated.mean, *table["balanced_accuracy"]) < 0.7
    assert (repeated.confusion.sum(axis=1).tolist(), len(repeated.recall_by_donor)) == ([600, 600], 60)


def test_one_donor_a_class_cannot_be_scored():
    adata = patients()[:40].copy()
    sd.tl.select_features(adata, "label", "fisher", n_features=3, groups="donor_id")
    assert "two or more donors" in adata.uns["select_features"]["held_out_note"]

"""How well some genes, or an embedding, predict the classes of cells that the model has not seen."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.labelled import Labelled, labelled, refuse_split_donors
from ..adapter.lazy.array import as_element
from ..adapter.records.leaks import leak_reason, selection_behind
from ..adapter.records.selections import Record, arguments_from, named_genes, options_for, values_to_select_on
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of, matrix_of
from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.source import array_source
from ..metrics.classification import ClassificationReport, Scoring, labelled_confusion, report_of
from ..metrics.labels import IGNORED, IgnoreLabels
from ..selection.classifiers.models import RIDGE, Model
from ..selection.evaluation.cross_validation import Evaluation, Validation, on_all_rows, validate
from ..selection.options import SelectionOptions
from ..selection.splits import split


@dataclass(frozen=True)
class CrossValidation:
    """The result of `tl.cross_validate`.

    Attributes
    ----------
    mean
        The score of the held-out predictions of all the folds together. For a selection, it is the `held_out_score`.
    interval
        Its 95% interval. With `groups`, it counts donors and not cells as the independent units.
    pvalue
        With `n_permutations`, the chance of so high a score if the labels had nothing to do with the values.
    scores
        The score of each fold. With `cv="loo"`, a single cell's score is 1 if it was predicted rightly, else 0.
    scoring, model
        The names of the score and of the classifier.
    confusion
        Counts of the held-out predictions of all the folds: true classes in rows, predicted in columns.
    report
        Their precision, recall and F1, as from `metrics.classification_report`.
    recall
        For each class, the share of its cells that were predicted rightly.
    recall_by_donor
        With `groups`, the share of each donor's cells that were predicted rightly.
    fold_genes
        Where the selection was repeated, the genes that each fold chose.
    probabilities
        With `probabilities=True`, each cell's held-out probability of each class, in the order of `recall`.
    """

    scores: np.ndarray = field(repr=False)
    mean: float
    interval: tuple[float, float]
    pvalue: float | None
    scoring: str
    model: str
    confusion: pd.DataFrame = field(repr=False)
    report: ClassificationReport = field(repr=False)
    recall: pd.Series = field(repr=False)
    recall_by_donor: pd.Series | None = field(repr=False)
    fold_genes: list[list[str]] | None = field(repr=False)
    probabilities: Any = field(repr=False)


def _inherited_groups(adata: AnnData, record: Record) -> str | bool | None:
    """Return the selection's `groups`, so that donors that it held out stay held out."""
    groups = record.get("groups")
    if isinstance(groups, str) and groups not in adata.obs:
        raise InputError("These genes were selected with groups=. Pass the same groups= here.")
    return groups if groups is None or isinstance(groups, str) else False


def _refuse_chosen_components(adata: AnnData, found: Labelled, use_rep: str) -> None:
    made = adata.uns.get("pca" if use_rep == "X_pca" else use_rep)
    genes = made.get("model", {}).get("genes") if isinstance(made, dict) else None
    if genes is not None and selection_behind(adata, found, genes) is not None:
        raise InputError(
            f"obsm[{use_rep!r}] was computed from genes that were chosen with the same labels, so a score would be too "
            "high: no cell is unseen. Leave out use_rep= and n_pcs= to score the genes themselves, which repeats the "
            "choice in each fold."
        )


@step(
    needs=["obs/{labels}", "obs/{groups}"],
    makes=["uns/{key_added}", "obsm/{key_added}_probabilities"],
    describes="obs/{labels}",
)
def cross_validate(
    adata: AnnData,
    labels: Any,
    *,
    genes: Any = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    cv: Any = 5,
    scoring: str = "balanced_accuracy",
    positive: Any = None,
    groups: Any = None,
    estimator: Any = None,
    priors: Any = None,
    ridge: float = RIDGE,
    diagonal: bool | None = None,
    probabilities: bool = False,
    n_permutations: int = 0,
    reselect: bool = True,
    layer: str | None = None,
    ignore_labels: IgnoreLabels = IGNORED,
    random_state: int = 0,
    key_added: str = "cross_validate",
) -> CrossValidation:
    """Score by cross-validation how well some genes, or an embedding, predict the labels of held-out cells.

    If `tl.select_features` or `tl.rank_features` chose the genes with the same labels, they are chosen again inside
    each fold. So the held-out cells never help to choose the genes that they test.

    Parameters
    ----------
    labels
        A column of `obs`, or a class for each cell. Cells without one are left out.
    genes
        Symbols or ids, a mask, or a boolean column of `var`. Default: the selected genes, else the highly variable
        ones, else all.
    use_rep, n_pcs
        Use this key of `obsm`, or its first `n_pcs` columns, instead of genes.
    cv
        A number of stratified folds; "loo" to leave out one cell, or one donor, at a time; a scikit-learn splitter or
        its splits; or an array of each cell's fold. A number above the size of every class means "loo".
    scoring, positive
        The score: "balanced_accuracy", "accuracy", "roc_auc", "precision", "recall" or "f1". The last three are of the
        class `positive`, or are averages if "_macro", "_micro" or "_weighted" is added. "roc_auc" is of `positive`, or
        else averaged over the classes.
    groups
        A column of `obs`, or each cell's donor. Donors are then held out whole. Without it, the call is refused if the
        labels are constant within a column named like "donor", "patient" or "sample". False allows that.
    estimator
        A scikit-learn classifier, its name, or a mapping of its `name` and parameters. Default: linear
        discriminant analysis.
    priors
        For the default model, "uniform" or a weight for each class. A higher weight raises a class's recall at the
        cost of its precision. Default: the classes' shares of the training cells.
    ridge
        For the default model, the regularisation: the share of each gene's variance that is added to its variance
        within classes.
    diagonal
        For the default model, ignore the covariance between genes. By default it is ignored if there are over 3,000
        genes, or too few cells to estimate it.
    probabilities
        Also give the held-out probabilities, and write them to `obsm[key_added + "_probabilities"]`.
    n_permutations
        For a p-value, repeat everything, a selection included, with shuffled labels up to this many times. With
        `groups`, whole donors exchange labels. 99 is enough to show 0.01.
    reselect
        If False, do not choose the genes again in each fold. This is fair only if they were chosen without these cells.
    layer
        Read this layer instead of X.
    ignore_labels
        Labels that mean "no class". Their cells are left out.
    random_state
        Seed of the folds.
    key_added
        The key in `uns` that keeps the result.

    Returns
    -------
    CrossValidation
        The score (`mean`), its 95% `interval`, the `scores` of the folds, the `confusion` matrix and the `recall` of
        each class.
    """
    if use_rep is None and n_pcs is not None:
        use_rep = "X_pca"
    if use_rep is not None and (genes is not None or layer is not None):
        raise InputError("use_rep= and n_pcs= take the place of genes= and layer=. Give one kind or the other.")
    options: SelectionOptions | None = None
    if use_rep not in (None, "X"):
        matrix = Matrix.of(array_source(f"obsm[{use_rep!r}]", embedding_of(adata, use_rep, n_pcs)))
        found, columns = labelled(adata, matrix, labels, groups, ignore_labels), np.arange(matrix.shape[1])
        if reselect:
            _refuse_chosen_components(adata, found, str(use_rep))
    else:
        if genes is None and use_rep is None:
            genes = next((name for name in ("selected", "highly_variable") if name in adata.var), None)
        columns = np.arange(adata.n_vars) if genes is None else named_genes(adata, genes)
        if not len(columns):
            raise InputError("genes= names no gene. Give at least one.")
        found = labelled(adata, matrix_of(adata, layer), labels, groups, ignore_labels)
        if reselect and (record := selection_behind(adata, found, adata.var_names[columns].to_numpy())):
            arguments = arguments_from(record["params"], estimator)
            if groups is None:
                groups = _inherited_groups(adata, record)
            if layer not in (None, arguments.get("layer")):
                raise InputError(f"These genes were not selected on layer={layer!r}. Leave it out, or select again.")
            matrix, log_base = values_to_select_on(adata, arguments)
            found = labelled(adata, matrix, labels, groups, ignore_labels)
            options = options_for(adata, found, arguments, log_base)
    allowed = None if options is None else options.allowed_genes(adata.n_vars)
    if reselect and (reason := leak_reason(adata, found, allowed)):
        raise InputError(reason)
    refuse_split_donors(adata, found, groups)

    cells = found.cells
    model, score = Model.of(priors, ridge, estimator, cells.names), Scoring.of(scoring, positive, cells.names)
    if diagonal and estimator is not None:
        raise InputError("diagonal= belongs to the default model, not to estimator=.")
    how = Evaluation(found.per_cell(cv), model, score, diagonal, probabilities, n_permutations, random_state)
    done = validate(cells, split(cells, how.cv, random_state), options or columns, how)
    classified = "genes" if use_rep in (None, "X") else str(use_rep)
    return _store(adata, found, done, score.name, positive, len(columns), classified, key_added)


def _store(
    adata: AnnData,
    found: Labelled,
    done: Validation,
    scoring: str,
    positive: Any,
    dimensions: int,
    classified: str,
    key: str,
) -> CrossValidation:
    confusion = labelled_confusion(done.confusion, found.cells.names)
    report = report_of(confusion, positive)
    record = found.record | {"mean": done.score, "interval": np.array(done.interval), "scoring": scoring}
    record |= {"scores": done.fold_scores, "pooled_score": done.score, "classified": classified}
    if done.pvalue is not None:
        record |= {"pvalue": done.pvalue, "shuffled_scores": done.shuffled_scores}
    record |= {"model": done.model, "dimensions": dimensions, "reselected": done.fold_genes is not None}
    record |= {"confusion": done.confusion, **{name: values.to_numpy() for name, values in report.classes.items()}}
    by_donor = fold_genes = chances = None
    if found.donor_names is not None:
        by_donor = pd.Series(done.recall_by_donor, found.donor_names, name="recall")
        record |= {"donors": np.array([str(name) for name in by_donor.index], object)}
        record |= {"recall_by_donor": done.recall_by_donor}
    if done.fold_genes is not None:
        fold_genes = [adata.var_names[genes].tolist() for genes in done.fold_genes]
        positions, counts = np.unique(np.concatenate(done.fold_genes), return_counts=True)
        record |= {"fold_genes": adata.var_names[positions].to_numpy(object), "fold_gene_counts": counts}
    adata.obsm.pop(f"{key}_probabilities", None)
    if done.probabilities is not None:
        chances = adata.obsm[f"{key}_probabilities"] = as_element(on_all_rows(done.probabilities, found.mask))
    adata.uns[key] = record
    return CrossValidation(
        done.fold_scores,
        done.score,
        done.interval,
        done.pvalue,
        scoring,
        done.model,
        confusion,
        report,
        report.classes["recall"],
        by_donor,
        fold_genes,
        chances,
    )

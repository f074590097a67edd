"""What each way of reducing the genes keeps of the classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.labelled import labelled, refuse_split_donors
from ..adapter.records.leaks import leak_reason
from ..adapter.steps.decorator import step
from ..adapter.values.expression import unscaled
from ..adapter.values.held import require_logged
from ..errors import InputError, check_choice, check_count
from ..metrics.labels import IGNORED, IgnoreLabels
from ..selection.classifiers.models import RIDGE
from ..selection.evaluation.comparison import COMPARABLE, compare_methods
from ..selection.options import SelectionOptions
from ..selection.splits import split


@step(
    needs=["obs/{labels}", "obs/{groups}"],
    makes=["uns/compare"],
    choices={"methods": COMPARABLE},
    describes="obs/{labels}",
)
def compare(
    adata: AnnData,
    labels: Any,
    *,
    methods: Sequence[str] | str | None = None,
    n_features: Sequence[int] | int = (10, 20, 50),
    cv: Any = 5,
    groups: Any = None,
    priors: Any = None,
    ridge: float = RIDGE,
    layer: str | None = None,
    ignore_labels: IgnoreLabels = IGNORED,
    random_state: int = 0,
) -> pd.DataFrame:
    """Compare ways to select genes or reduce dimensions, by how well each predicts the labels of held-out cells.

    All are scored on the same cross-validation folds. Each is fitted without the fold that tests it.

    Parameters
    ----------
    labels, cv, groups, priors, ridge, layer, ignore_labels, random_state
        As for `tl.cross_validate`.
    methods
        Any of "all" (every gene), "variance", "highly_variable", "pca", "random" and the methods of
        `tl.select_features`. Default: every one but "backward". "highly_variable" is included only if the values are
        logged.
    n_features
        The numbers of genes, or of components, to try.

    Returns
    -------
    DataFrame
        A row for each method and size, also kept in `uns["compare"]["table"]`. `balanced_accuracy`, `accuracy` and
        `f1_macro` score the held-out predictions of `model`, over all folds together. `balanced_accuracy_std` is the
        spread between folds. `rand_index` and `adjusted_rand_index` score k-means clusters of the held-out cells,
        averaged over the folds. `bytes` is the size of the reduced matrix in dense float32. `seconds` is the method's
        own time for all the folds.
    """
    sizes = np.ravel(n_features).tolist()
    for size in sizes or [0]:
        check_count("n_features", size or 0)
    values = unscaled(adata, layer)
    found = labelled(adata, values.matrix, labels, groups, ignore_labels)
    cells = found.cells
    if methods is None:
        unwanted = ["backward"] if values.held.kind == "log" else ["backward", "highly_variable"]
        methods = [method for method in COMPARABLE if method not in unwanted]
    methods = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    for method in methods or [""]:
        check_choice("methods", method, COMPARABLE)
    if "highly_variable" in methods:
        require_logged(values.element, "compare with 'highly_variable'")
    if reason := leak_reason(adata, found):
        raise InputError(reason)
    refuse_split_donors(adata, found, groups)

    folds = split(cells, found.per_cell(cv), random_state).expanded("every method")
    options = SelectionOptions(
        "fisher", priors=priors, ridge=ridge, random_state=random_state, log_base=values.held.base
    )
    table, seconds = compare_methods(cells, folds, methods, sizes, options)
    adata.uns["compare"] = found.record | {"table": table.copy(), "n_folds": folds.count, "shared_seconds": seconds}
    return table

"""Marker genes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import column_of, gene_mask
from ..adapter.labelled import donor_column
from ..adapter.records.ambient import ambient_shares
from ..adapter.steps.declaration import Arguments, Cost
from ..adapter.steps.decorator import step
from ..adapter.values.expression import expression_of, with_true_zeros
from ..engine import budget
from ..engine.progress import log
from ..engine.threads import spans, thread_map
from ..errors import InputError, counted, suggest
from ..markers import cell_tests
from ..metrics.labels import encode_labels
from ..stats.moments import Groups
from ..stats.ranks import ALL_CELLS

METHODS = ("t-test", "t-test_overestim_var", "wilcoxon", "logreg")
CORRECTIONS = {"benjamini-hochberg": cell_tests.benjamini_hochberg, "bonferroni": cell_tests.bonferroni}
COLUMNS = {"names": "O", "scores": "f4", "pvals": "f8", "pvals_adj": "f8", "logfoldchanges": "f4"}
WORK_TYPES = ("i8", *list(COLUMNS.values())[1:])  # a name is first the number of its gene
COLUMN_BYTES, SHARE_BYTES = 32, 16  # for each group and gene: the five columns; `pts` and `pts_rest`
WORK_BYTES = 200  # for each gene, while one group is tested
RESULT_SHARE = 0.25  # of the budget, up to which tables list every gene


def _position(names: list[str], name: object, groupby: str) -> int:
    if str(name) not in names:
        raise InputError(f"There is no group {name!r} in obs[{groupby!r}]. {suggest(name, names)}")
    return names.index(str(name))


def _comparisons(
    sizes: np.ndarray, names: list[str], groups: str | Sequence[str | int], reference: str | int, groupby: str
) -> tuple[list[int], list[int], int]:
    """Return the groups to test, those too small to test, and the reference."""
    if isinstance(groups, str | int) and groups != "all":
        raise InputError(f"groups={groups!r} must be 'all' or a list, such as [{groups!r}].")
    base = ALL_CELLS if reference == "rest" else _position(names, reference, groupby)
    wanted = np.flatnonzero(sizes).tolist() if groups == "all" else [_position(names, g, groupby) for g in groups]
    wanted = [group for group in dict.fromkeys(wanted) if group != base]
    others = sizes.sum() - sizes if base == ALL_CELLS else np.full(len(sizes), sizes[base])
    testable = (sizes >= 2) & (others >= 2)
    return [g for g in wanted if testable[g]], [g for g in wanted if not testable[g]], base


def all_genes_fit(n_groups: int, n_genes: int) -> bool:
    """Return whether a result that lists every gene for every group leaves most of the budget free."""
    return budget.fits((COLUMN_BYTES + SHARE_BYTES) * n_groups * n_genes, RESULT_SHARE)


def _n_listed(n_groups: int, n_genes: int, length: int) -> int:
    """Return the most genes that the tables of shares list."""
    return n_genes if all_genes_fit(n_groups, n_genes) else min(length * n_groups, n_genes)


def _needed_bytes(n_groups: int, n_genes: int, length: int, pts: bool) -> float:
    result_bytes = n_groups * (COLUMN_BYTES * length + SHARE_BYTES * _n_listed(n_groups, n_genes, length) * pts)
    return result_bytes / 0.6 + WORK_BYTES * n_genes  # the rest is for the sums


def _least_bytes(adata: AnnData, arguments: Arguments) -> float:
    """Return what the step needs if it tests every group against the rest in all the genes of X, or else 0."""
    on_x = arguments["mask_var"] is None and (adata.raw is None or arguments["use_raw"] is False)
    if not (on_x and isinstance(arguments["groups"], str) and arguments["groups"] == "all"):
        return 0
    n_groups = int((adata.obs[arguments["groupby"]].value_counts() > 1).sum()) - (arguments["reference"] != "rest")
    length = min(arguments["n_genes"] or adata.n_vars, adata.n_vars)
    return _needed_bytes(n_groups, adata.n_vars, length, arguments["pts"])


def _share_tables(sides: cell_tests.Sides, labels: list[str], genes: pd.Index, listed: np.ndarray) -> dict[str, Any]:
    """Return `pts` and `pts_rest` of the `listed` genes."""
    shares = np.empty((2, len(labels), listed.sum()))

    def fill(group: int) -> None:
        shares[:, group] = sides.shares(group) if listed.all() else sides.shares(group)[:, listed]

    thread_map(fill, range(len(labels)), task_bytes=WORK_BYTES * len(genes))
    tables = (pd.DataFrame(table.T, index=genes[listed], columns=labels, copy=False) for table in shares)
    return dict(zip(("pts", "pts_rest"), tables, strict=True))


@step(
    needs=["obs/{groupby}"],
    makes=["uns/{key_added|rank_genes_groups}"],
    choices={"method": METHODS, "corr_method": CORRECTIONS},
    describes="obs/{groupby}",
    computed=True,
    cost=Cost(least_bytes=_least_bytes),
)
def rank_genes_groups(
    adata: AnnData,
    groupby: str,
    *,
    mask_var: np.ndarray | str | None = None,
    use_raw: bool | None = None,
    groups: str | Sequence[str | int] = "all",
    reference: str | int = "rest",
    n_genes: int | None = None,
    rankby_abs: bool = False,
    pts: bool = True,
    key_added: str | None = None,
    copy: bool = False,
    method: str | None = None,
    corr_method: str = "benjamini-hochberg",
    tie_correct: bool = True,
    layer: str | None = None,
    exact: bool | None = None,
) -> AnnData | None:
    """Find the marker genes of each group of cells.

    After `pp.scale` it tests the values from before scaling.

    Writes `uns["rank_genes_groups"]` in scanpy's layout: `names`, `scores`, `logfoldchanges`, `pvals`, `pvals_adj`,
    `pts` and `pts_rest`. It adds `skipped`, the groups too small to test; `n_left_out`, the cells without a group;
    and for Wilcoxon's test `auc_error_bound`, which is 0 where the ranks are exact. After `pp.call_cells` has found
    empty droplets, `ambient_share` says how much of each gene's counts in each group the ambient RNA would explain.

    Parameters
    ----------
    groupby
        The column of `obs` that holds the groups.
    mask_var
        Test only these genes: a mask, or a column of `var`.
    use_raw, layer
        The matrix to test. Default: the logged values, of raw or else of X. Counts are used only if chosen here.
    groups
        The groups to report.
    reference
        The group to compare with, or "rest" for all other cells that have a group.
    n_genes
        Keep this many genes a group. Default: all. If the shares of all genes would not fit the budget, `pts`,
        `pts_rest` and `ambient_share` then hold only the genes that some group keeps.
    rankby_abs
        Order the genes by their absolute score.
    pts
        Report the share of cells that express each gene.
    key_added
        Use this key in `uns` instead.
    copy
        Return a copy with the results.
    method
        "t-test" (Welch's; the default), "t-test_overestim_var", "wilcoxon", or "logreg", whose p-values are NaN.
    corr_method
        "benjamini-hochberg" or "bonferroni", over the genes of each group.
    tie_correct
        Correct Wilcoxon's variance for ties, of which zeros make many.
    exact
        Whether Wilcoxon's test sorts the values, in as many passes as the budget needs, or ranks them in 256 bins,
        in two. Default: exact up to 50,000 cells.
    """
    method = method or "t-test"
    if n_genes is not None and (n_genes < 1 or n_genes % 1):
        raise InputError(f"n_genes={n_genes!r} must be a whole number, 1 or more.")
    adata = adata.copy() if copy else adata
    codes, categories = encode_labels(column_of(adata.obs, groupby), ignore_labels=None)
    names, sizes = list(map(str, categories)), Groups(codes, len(categories)).sizes()
    tested, skipped, base = _comparisons(sizes, names, groups, reference, groupby)
    expression = expression_of(adata, "rank_genes_groups", layer, use_raw)
    matrix, var, from_raw, held = expression.matrix, expression.var, expression.from_raw, expression.held
    detections, mask = with_true_zeros(adata, expression), np.ones(len(var), bool)
    if mask_var is not None:
        mask = gene_mask(AnnData(var=var) if from_raw else adata, mask_var)
        matrix, var = matrix.take(genes=mask), var[mask]
    if not len(var) or not sizes.any():
        raise InputError(
            f"Nothing can be tested: there are {counted(len(var), 'gene')} to test, and {counted(sizes.sum(), 'cell')} "
            f"with a value in obs[{groupby!r}]. Check mask_var and groupby."
        )
    length = min(int(n_genes or len(var)), len(var))
    n_listed = _n_listed(len(tested), len(var), length)
    purpose = f"Keeping {length} marker genes (see n_genes=) for each of {len(tested)} groups"
    budget.require(_needed_bytes(len(tested), len(var), length, pts), purpose)
    if skipped:
        small = ", ".join(f"{names[g]!r} ({counted(sizes[g], 'cell')})" for g in skipped)
        log.warning(
            f"These groups of {groupby} get no markers: {small}. A test needs at least 2 cells in the group, and 2 "
            "to compare it with."
        )
    if n_left_out := adata.n_obs - int(sizes.sum()):
        log.info(f"The markers leave out {counted(n_left_out, 'cell')} with no value in obs[{groupby!r}].")
    if tested and (donor := donor_column(adata, groupby, codes >= 0, codes[codes >= 0])):
        log.warning(
            f"obs[{groupby!r}] is constant within each group of obs[{donor!r}], so these p-values do not hold: they "
            f"count cells as replicates. Compare donors with tl.differential_expression(adata, {groupby!r}, "
            "donor=...) and tl.differential_abundance, where donor= is the column that names the individuals."
        )

    # Number the tested groups first. The reference, or all remaining cells, becomes one more group.
    numbers = np.full(len(names) + 1, -1, np.int32)
    numbers[slice(len(names)) if base == ALL_CELLS else base] = len(tested)
    numbers[tested] = np.arange(len(tested))
    codes = numbers[codes]
    matrix, compared = matrix.take(codes >= 0), Groups(codes[codes >= 0], int(codes.max()) + 1)
    base = base if base == ALL_CELLS else len(tested)
    exact = matrix.shape[0] <= cell_tests.EXACT_CELLS if exact is None else exact

    genes, labels = var.index.to_numpy(object), [names[group] for group in tested]
    result: dict[str, Any] = {}  # a table without columns cannot be stored
    errors, listed = [0.0], np.full(len(genes), n_listed == len(genes))

    def report(some: slice) -> float:
        columns, error = [np.empty((some.stop - some.start, length), kind) for kind in WORK_TYPES], 0.0
        for row, group in enumerate(range(some.start, some.stop)):
            found = test.contrast(group)
            order = cell_tests.best_first(found.scores, rankby_abs)[:length]
            adjusted = CORRECTIONS[corr_method](found.pvals)
            change = cell_tests.log2_fold_change(test.sides.means(group), held.log_base, held.logarithm != "log")
            columns[0][row], error = order, max(error, found.auc_error)
            for column, values in zip(columns[1:], (found.scores, found.pvals, adjusted, change), strict=True):
                column[row] = values[order]
        listed[columns[0]] = True
        for table, column in zip(tables, columns, strict=True):
            table[:, some] = genes[column.T] if table.dtype == object else column.T
        return error

    if tested:
        if method == "wilcoxon":
            test = cell_tests.wilcoxon(matrix, compared, base, tie_correct=tie_correct, exact=exact)
        elif method == "logreg":
            test = cell_tests.logistic(matrix, compared, base)
        else:
            test = cell_tests.welch(matrix, compared, base, overestimate=method != "t-test")
        # A record holds one place of every group, so groups are written several at a time, to fill whole cache lines.
        batch = 1 + min(len(tested) // 32, 15)
        tables = [np.empty((length, len(tested)), kind) for kind in COLUMNS.values()]
        task_bytes = WORK_BYTES * len(genes) + 2 * COLUMN_BYTES * batch * length
        errors = thread_map(report, spans(len(tested), batch), task_bytes=task_bytes)
        for key, table in zip(COLUMNS, tables, strict=True):
            result[key] = np.recarray(length, [(label, table.dtype) for label in labels], buf=table)
        if pts and detections is not expression.matrix:
            del test
            test = cell_tests.welch(detections.take(codes >= 0, mask), compared, base, overestimate=False)
        if pts:
            result |= _share_tables(test.sides, labels, var.index, listed)
        del test
        wanted = np.ones(adata.n_vars, bool) if listed.all() else adata.var_names.isin(genes[listed])
        if (ambient := ambient_shares(adata, codes, labels, wanted)) is not None:
            result["ambient_share"] = ambient
    params = {"groupby": groupby, "reference": str(reference), "method": method, "use_raw": from_raw}
    params |= {"layer": expression.layer, "corr_method": corr_method}
    if method == "wilcoxon":
        params |= {"tie_correct": tie_correct, "exact": exact}
        result["auc_error_bound"] = max(errors)
    left_out = {"skipped": np.array([names[group] for group in skipped], object), "n_left_out": n_left_out}
    adata.uns[key_added or "rank_genes_groups"] = {"params": params} | result | left_out
    return adata if copy else None

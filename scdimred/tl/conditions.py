"""What differs between conditions, with donors as the replicates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.donor_samples import DonorSamples, donor_samples, named_groups
from ..adapter.genes import with_symbols
from ..adapter.steps.decorator import step
from ..adapter.values.expression import counts_of, counts_under
from ..adapter.values.held import require_counts
from ..adapter.values.matrices import element_of
from ..differential.abundance import abundance_effects
from ..differential.design import Comparison, Untestable
from ..differential.gene_effects import gene_effects
from ..differential.pseudobulk import Pseudobulks, pseudobulks
from ..differential.quasi_likelihood import Effects
from ..engine import budget
from ..engine.progress import log
from ..errors import InputError, check_numbers, counted
from ..markers.cell_tests import benjamini_hochberg
from ..stats.grouped import cross_table
from ..stats.moments import Groups

COLUMNS = ["obs/{condition}", "obs/{donor}", "obs/{groupby}", "obs/{covariates}"]
ALL_CELLS = "all"  # the name of the only group, where there is no `groupby`
SIGNIFICANT = 0.05
ONE_SIDED = 3  # the log2 fold change in abundance from which a group may be a state that the condition causes
TOP_GENES = 10  # of each comparison, that are also kept in `uns`
BYTES_PER_RESULT = 160  # a row of the table, and its copy when the pieces are joined


@dataclass
class _Results:
    """Collects the table of a step, and a summary with a row for each group and condition."""

    samples: DonorSamples
    tables: list[pd.DataFrame] = field(default_factory=list)
    summary: list[dict[str, Any]] = field(default_factory=list)

    def _labels(self, condition: int) -> dict[str, str]:
        names = self.samples.study.condition_names
        return {"condition": names[condition], "reference": names[self.samples.reference]}

    def add(
        self, group: str, condition: int, comparison: Comparison, effects: Effects, first: dict, last: dict
    ) -> None:
        """Add the tests of one comparison, between the columns `first` and `last`, from the lowest p-value up."""
        pvalue = effects.pvalue
        tests = {"log2fc": effects.log2fc, "pvalue": pvalue, "padj": benjamini_hochberg(pvalue)}
        tests |= {"log2fc_se": effects.standard_error, "statistic": effects.statistic}
        table = pd.DataFrame({"group": group} | first | tests | last | self._labels(condition))
        self.tables.append(table.take(np.lexsort((-np.abs(effects.statistic), pvalue))))
        n_reference, n_condition = np.bincount(comparison.treated)
        numbers = {"n_donors": n_condition, "n_donors_reference": n_reference, "n_pairs": comparison.n_pairs}
        numbers |= {"n_tested": len(table), "n_significant": (tests["padj"] <= SIGNIFICANT).sum()}
        self.summary.append({"group": group} | self._labels(condition) | numbers | {"skipped": ""})

    def skip(self, group: str, condition: int, reason: str) -> None:
        numbers = dict.fromkeys(("n_donors", "n_donors_reference", "n_pairs", "n_tested", "n_significant"), 0)
        self.summary.append({"group": group} | self._labels(condition) | numbers | {"skipped": reason})

    def finish(self, adata: AnnData, key: str, params: dict[str, Any], remedy: str) -> pd.DataFrame:
        """Name what was skipped, write the summary and the top findings to `uns[key]`, and return the table."""
        skipped = defaultdict(list)
        for row in (row for row in self.summary if row["skipped"]):
            skipped[row["condition"], row["skipped"]].append(row["group"])
        clauses = [f"{name!r} in {', '.join(groups)}, as {reason}" for (name, reason), groups in skipped.items()]
        if not self.tables:
            raise InputError(f"Nothing can be tested. Skipped: {'; '.join(clauses[:5])}. {remedy}")
        if clauses:
            log.warning(f"{key} skipped some comparisons: {'; '.join(clauses)}.")
        reference = self.summary[0]["reference"]
        log.info(f"The fold changes of {key} are relative to {params['condition']} = {reference!r}.")
        params = {name: value for name, value in params.items() if value is not None} | {"reference": reference}
        table = pd.concat(self.tables, ignore_index=True)
        table = with_symbols(table, adata.var, "gene") if "gene" in table else table
        top = table[table["padj"] <= SIGNIFICANT].groupby(["group", "condition"]).head(TOP_GENES)
        adata.uns[key] = {"params": params, "summary": pd.DataFrame(self.summary), "top": top.reset_index(drop=True)}
        return table


def _listed(covariates: str | Sequence[str] | None) -> list[str]:
    return [covariates] if isinstance(covariates, str) else list(dict.fromkeys(covariates or ()))


def _measured_everywhere(var: pd.DataFrame) -> np.ndarray:
    """Mask the genes that every joined sample measured. The zeros of the others would pass for a change."""
    measured = np.asarray(var.get("n_samples_measured", np.zeros(len(var))))
    if not (everywhere := measured == measured.max(initial=0)).all():
        log.warning(f"The test leaves out {counted((~everywhere).sum(), 'gene')} that some samples did not measure.")
    return everywhere


def _test_genes(results: _Results, group: str, found: Pseudobulks, genes: pd.Index, n_groups: int) -> None:
    usable = found.sums.any(axis=1)
    for condition in results.samples.compared:
        try:
            if len(usable) and not usable.any():
                raise Untestable("the cells have no counts")
            comparison = results.samples.comparison(condition, found.samples, usable)
            tested, means, effects = gene_effects(found.sums, comparison)
        except Untestable as reason:
            results.skip(group, condition, str(reason))
        else:
            n_rows = len(tested) + sum(map(len, results.tables))
            if not budget.fits(BYTES_PER_RESULT * n_rows + budget.held()):  # name enough for those to come, too
                n_rows += len(genes) * (n_groups * len(results.samples.compared) - len(results.summary) - 1)
                budget.require(BYTES_PER_RESULT * n_rows, f"A table of up to {n_rows} tests")
            results.add(group, condition, comparison, effects, {"gene": genes[tested]}, {"mean_count": means})


@step(needs=COLUMNS, makes=["uns/{key_added|differential_expression}"], describes="obs/{groupby}")
def differential_expression(
    adata: AnnData,
    condition: str,
    *,
    donor: str,
    groupby: str | None = None,
    covariates: str | Sequence[str] | None = None,
    reference: str | int | None = None,
    min_cells: int = 1,
    layer: str | None = None,
    key_added: str | None = None,
) -> pd.DataFrame:
    """Test which genes differ between conditions in each cluster, with donors as the replicates (pseudobulk).

    Counts are summed by donor and condition, and given a negative binomial quasi-likelihood test. A donor who is in
    both conditions is treated as a pair.

    In `uns["differential_expression"]`, `summary` gives the donors behind each comparison, or the reason it was
    skipped. `top` gives its first ten genes at a false discovery rate of 5%.

    Parameters
    ----------
    condition
        The column of `obs` that holds the conditions. Each is compared with the reference.
    donor
        The column that says which individual each cell is from. Each condition needs two or more.
    groupby
        The column of clusters or cell types. By default all cells are one group, named "all".
    covariates
        Columns to adjust for, such as sex, age or a batch. Numeric columns are continuous, and all others categorical.
    reference
        The condition to compare with. Default: the first category, or the first value in sorted order.
    min_cells
        Leave out a pseudobulk sample (one donor, condition and group) with fewer cells than this.
    layer
        The layer that holds the counts. By default they are found, even after X was normalised.
    key_added
        Use this key in `uns` instead.

    Returns
    -------
    DataFrame
        A row for each group, condition and gene with enough counts: `group`, `gene`, `log2fc` (of `condition` over
        `reference`), `pvalue`, `padj` (Benjamini-Hochberg, within the group and condition), `log2fc_se`, `statistic` (a
        t statistic) and `mean_count` (of the pseudobulk samples). If the genes are named by id, `symbol` follows
        `gene`.
    """
    check_numbers(1, whole=True, min_cells=min_cells)
    covariates = _listed(covariates)
    results = _Results(samples := donor_samples(adata, condition, donor, covariates, reference))
    one_group = Groups(np.zeros(adata.n_obs, np.int8), 1), [ALL_CELLS]
    groups, names = one_group if groupby is None else named_groups(adata, groupby)
    if layer is None:
        counts = counts_of(adata, "differential_expression")
    else:
        counts = counts_under(element_of(adata, layer)) or element_of(adata, layer)
    require_counts(counts, "differential_expression")

    genes = _measured_everywhere(adata.var)
    sums = pseudobulks(counts.matrix.take(genes=genes), groups, samples.of_cells, min_cells)
    for name in names:  # no name is bound to the sums, so those of one batch are gone before the next is read
        _test_genes(results, name, next(sums), adata.var_names[genes], len(names))
    params = {"condition": condition, "donor": donor, "groupby": groupby, "min_cells": min_cells, "layer": layer}
    remedy = "Use larger groups, fewer covariates or a lower min_cells."
    return results.finish(adata, key_added or "differential_expression", params | {"covariates": covariates}, remedy)


@step(needs=COLUMNS, makes=["uns/{key_added|differential_abundance}"], describes="obs/{groupby}")
def differential_abundance(
    adata: AnnData,
    condition: str,
    *,
    donor: str,
    groupby: str,
    covariates: str | Sequence[str] | None = None,
    reference: str | int | None = None,
    key_added: str | None = None,
) -> pd.DataFrame:
    """Test which clusters are more or less abundant in a condition, with donors as the replicates.

    Changes are measured against the groups that do not change, so one that grows does not make all others seem to
    shrink. In `uns["differential_abundance"]`, `summary` gives the donors behind each comparison, and `top` the groups
    that change at a false discovery rate of 5%.

    Parameters
    ----------
    condition, donor, covariates, reference, key_added
        As for `tl.differential_expression`.
    groupby
        The column of clusters or cell types.

    Returns
    -------
    DataFrame
        A row for each group and condition: `group`, `log2fc` (of `condition` over `reference`), `pvalue`, `padj`
        (Benjamini-Hochberg, within the condition), `log2fc_se` and `statistic` (a t statistic). `share` and
        `share_reference` are the group's mean share of a donor's cells. `baseline` marks the groups that changes are
        measured against.
    """
    if groupby is None:
        raise InputError("differential_abundance compares groups of cells. Name their column with groupby=.")
    covariates = _listed(covariates)
    results = _Results(samples := donor_samples(adata, condition, donor, covariates, reference))
    groups, names = named_groups(adata, groupby)
    budget.require(32 * groups.count * samples.of_cells.count, f"Counting the cells of {groups.count} groups")
    all_cells = cross_table(groups, samples.of_cells).astype(float)

    for each in samples.compared:
        try:
            comparison = samples.comparison(each, np.arange(samples.of_cells.count), all_cells.any(axis=0))
            cells = all_cells[:, comparison.rows]
            present = cells.any(axis=1)
            effects, baseline = abundance_effects(cells[present], comparison)
        except Untestable as reason:
            results.skip(ALL_CELLS, each, str(reason))
            continue
        shares, treated = cells[present] / cells.sum(axis=0), comparison.treated
        described = {"share": shares[:, treated].mean(axis=1), "share_reference": shares[:, ~treated].mean(axis=1)}
        tested = {"group": np.array(names, object)[present]}
        results.add(ALL_CELLS, each, comparison, effects, tested, described | {"baseline": baseline})
        for group in np.flatnonzero(~present):
            results.skip(names[group], each, "the compared donors have no such cells")
    params = {"condition": condition, "donor": donor, "groupby": groupby, "covariates": covariates}
    table = results.finish(adata, key_added or "differential_abundance", params, "Choose another groupby.")
    if len(one_sided := table["group"][(table["padj"] <= SIGNIFICANT) & (table["log2fc"].abs() >= ONE_SIDED)].unique()):
        log.warning(
            f"These groups of {groupby} lie almost wholly in one condition: {', '.join(one_sided)}. Two of them may be "
            "one cell type that the condition has split. A change of expression then looks like a change of "
            "abundance, and the tests of expression understate it. Join such groups, as with tl.name_clusters, and "
            "test again."
        )
    return table

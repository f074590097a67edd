"""Choosing highly variable genes."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import batches_of
from ..adapter.genes import with_symbols
from ..adapter.steps.decorator import step
from ..adapter.subsetting import keep
from ..adapter.values.expression import counts_of
from ..adapter.values.held import checked_counts, kinds_except, require_logged
from ..adapter.values.matrices import element_of
from ..errors import InputError, counted
from ..selection.variable_genes import OF_COUNTS, Cutoffs, VariableGenes
from ..stats.moments import Groups

SMALLEST_BATCH = {"seurat": 2, "cell_ranger": 2, "seurat_v3": 10, "seurat_v3_paper": 10, "pearson_residuals": 2}
_COLUMNS = ["highly_variable_rank", "highly_variable_nbatches", "highly_variable_intersection"]
_COLUMNS += ["dispersions", "dispersions_norm", "variances", "variances_norm", "residual_variances"]


def _voting_batches(adata: AnnData, key: str, flavor: str, min_batch_size: int) -> Groups:
    smallest, by_name = SMALLEST_BATCH[flavor], flavor == "pearson_residuals"  # the first name sets scanpy's clip
    batches, names = batches_of(adata, key)
    sizes = batches.sizes()
    voting = sizes >= min_batch_size
    if not voting.any():
        raise InputError(f"No batch of obs[{key!r}] has min_batch_size={min_batch_size} cells. Lower it.")
    if (tiny := voting & (sizes < smallest)).any():
        raise InputError(
            f"Batch {names[tiny][0]!r} of obs[{key!r}] has {counted(sizes[tiny][0], 'cell')}, too few to rank genes "
            f"by. To choose genes without such batches, pass min_batch_size={smallest}."
        )
    order = np.argsort(names.to_numpy()) if by_name else np.arange(len(names))
    numbers = np.full(len(names), -1, np.int32)
    numbers[order[voting[order]]] = np.arange(voting.sum())
    return Groups(numbers[batches.codes], int(voting.sum()))


@step(
    needs=["obs/{batch_key}"],
    makes=["uns/hvg", *(f"var/{name}" for name in ("highly_variable", "means", *_COLUMNS))],
    choices={"flavor": SMALLEST_BATCH},
    takes=kinds_except("scaled"),
    computed=True,
    picks_genes=lambda arguments: arguments["subset"],
)
def highly_variable_genes(
    adata: AnnData,
    *,
    layer: str | None = None,
    n_top_genes: int | None = None,
    min_disp: float = 0.5,
    max_disp: float = np.inf,
    min_mean: float = 0.0125,
    max_mean: float = 3,
    span: float = 0.3,
    n_bins: int = 20,
    flavor: str = "seurat",
    subset: bool = False,
    inplace: bool = True,
    batch_key: str | None = None,
    min_batch_size: int = 0,
    theta: float = 100,
    clip: float | None = None,
    check_values: bool = True,
) -> pd.DataFrame | None:
    """Mark the highly variable genes: those that vary more than others of similar mean.

    Writes `var["highly_variable"]`, which `pp.pca` uses, and the flavour's statistics under scanpy's names.

    Parameters
    ----------
    layer
        Read this layer instead of X.
    n_top_genes
        Choose exactly this many, or all that vary if they are fewer. By default "seurat" and "cell_ranger" take the
        genes within the four cutoffs, and the other flavours take 2,000.
    min_disp, max_disp, min_mean, max_mean
        Cutoffs on the normalised dispersion and the mean.
    span
        For "seurat_v3" and "seurat_v3_paper", the share of the genes in each local (loess) fit.
    n_bins
        Bins of mean expression, for "seurat".
    flavor
        "seurat" and "cell_ranger" need logged values. "seurat_v3", "seurat_v3_paper" and "pearson_residuals" use the
        counts, even after X was normalised.
    subset
        Drop the other genes.
    inplace
        If False, return the columns instead of writing them.
    batch_key
        A column of `obs`. Genes are ranked within each batch, and those chosen in many batches win.
    min_batch_size
        Batches with fewer cells do not help to choose the genes. Their cells stay in the data.
    theta, clip
        For "pearson_residuals", as in `pp.normalize_pearson_residuals`. With batches the default `clip` is, as in
        scanpy, the square root of the size of the batch whose name sorts first.
    check_values
        If False, the flavours that use counts read X itself, and accept values that are not whole numbers.
    """
    element, name = element_of(adata, layer), f"highly_variable_genes with flavor={flavor!r}"
    batches = _voting_batches(adata, batch_key, flavor, min_batch_size) if batch_key else None
    matrix, base = element.matrix, None
    if flavor in OF_COUNTS:
        element = counts_of(adata, name) if layer is None and check_values else element
        matrix = checked_counts(element, name, check_values)
    else:
        base = require_logged(element, name).base
    cutoffs = Cutoffs(min_mean, max_mean, min_disp, max_disp)
    fitted = VariableGenes(flavor, n_top_genes, cutoffs, n_bins, span, base, theta, clip).fit(matrix, batches)
    table, chosen = fitted.table_, fitted.chosen_
    if not inplace:
        return with_symbols(table.set_index(adata.var_names), adata.var)[chosen if subset else slice(None)]
    adata.var = adata.var.drop(columns=_COLUMNS, errors="ignore").assign(**{c: table[c].to_numpy() for c in table})
    adata.uns["hvg"] = {"flavor": flavor}
    if subset:
        keep(adata, genes=chosen)
    return None

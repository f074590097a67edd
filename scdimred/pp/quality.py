"""Quality metrics of cells and genes."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import gene_mask
from ..adapter.genes import with_symbols
from ..adapter.mitochondrial import mitochondrial_genes
from ..adapter.steps.decorator import step
from ..adapter.values.depth import counts_for_cell_totals
from ..adapter.values.held import DESCRIPTIONS, held_in, require, require_counts
from ..adapter.values.matrices import element_of
from ..errors import InputError
from ..stats.composition import Composition
from ..stats.totals import MIN_GENES, Limits, cell_totals, gene_totals, numbers_in, survey

USUAL_TOPS = (50, 100, 200, 500)
_BY_GENE = ("n_cells_by_", "mean_", "log1p_mean_", "pct_dropout_by_", "total_", "log1p_total_")


def gene_sets(adata: AnnData, qc_vars: Collection[str] | str | None) -> dict[str, np.ndarray]:
    """Return a mask for each of `qc_vars`. By default that is of the mitochondrial genes, if there are any."""
    names = ["mt"] if qc_vars is None else [qc_vars] if isinstance(qc_vars, str) else qc_vars
    sets = {}
    for name in names:
        mitochondrial = name.lower() in ("mt", "mito")
        mask = mitochondrial_genes(adata.var) if mitochondrial and name not in adata.var else gene_mask(adata, name)
        if mask.any() or not mitochondrial:
            sets[name] = mask
        elif qc_vars is not None:
            raise InputError(
                f"qc_vars names {name!r}, but no gene is marked or recognised as mitochondrial (the first gene is "
                f"{adata.var_names[0]!r}). Mark them in var[{name!r}], or leave it out of qc_vars and of the filters."
            )
    return sets


@step(
    makes=[
        *(f"obs/{start}{{expr_type}}*" for start in ("total_", "log1p_total_", "pct_")),
        *(f"obs/{start}{{var_type}}_by_*" for start in ("n_", "log1p_n_")),
        *(f"var/{start}{{expr_type}}" for start in _BY_GENE),
    ]
)
def calculate_qc_metrics(
    adata: AnnData,
    *,
    expr_type: str = "counts",
    var_type: str = "genes",
    qc_vars: Collection[str] | str | None = None,
    percent_top: Collection[int] | None = USUAL_TOPS,
    layer: str | None = None,
    use_raw: bool = False,
    inplace: bool = False,
    log1p: bool = True,
) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """Compute quality metrics of cells and genes, such as total counts and the mitochondrial share.

    They are computed from the counts, even after X was normalised.

    Parameters
    ----------
    expr_type, var_type
        The words used in the columns' names. With any `expr_type` but "counts", X is read as it is.
    qc_vars
        Boolean columns of `var`, such as "ribo". Each cell's share of counts in those genes is reported. "mt" needs no
        column: mitochondrial genes are recognised by symbol or Ensembl id. Default: "mt", if the data has such genes.
    percent_top
        For each number n, report the share of a cell's counts in its n most expressed genes. Defaults above the number
        of genes are left out.
    layer, use_raw
        Read this layer, or raw, as it is.
    inplace
        Write the columns to `obs` and `var`, and return nothing.
    log1p
        Also report log(1 + x) of each count.

    Returns
    -------
    tuple of DataFrame or None
        The columns for `obs` and for `var`, under scanpy's names. None with `inplace=True`.
    """
    element = element_of(adata, layer, use_raw)
    as_it_is = layer is not None or use_raw or expr_type != "counts" or held_in(element).kind == "continuous"
    matrix = (element := element if as_it_is else counts_for_cell_totals(adata, "calculate_qc_metrics")).matrix
    genes_of = AnnData(var=adata.raw.var) if use_raw else adata
    if inplace and not genes_of.var_names.equals(adata.var_names):
        raise InputError("raw has other genes than X, so its metrics do not fit in var. Use inplace=False.")
    sets = gene_sets(genes_of, qc_vars)
    tops = sorted(top for top in percent_top or () if percent_top is not USUAL_TOPS or top <= matrix.shape[1])
    if tops and not 0 < tops[0] <= tops[-1] <= matrix.shape[1]:
        raise InputError(f"percent_top={percent_top} must lie between 1 and the number of genes, {matrix.shape[1]}.")
    parts = survey(matrix, Limits("detected", MIN_GENES), Composition(list(sets.values()), tops), guessed=True)
    if not as_it_is:
        require_counts(element, "calculate_qc_metrics")
    elif matrix.transforms or numbers_in(matrix).negative:
        require(
            element, DESCRIPTIONS.keys() - {"scaled", "continuous"}, "calculate_qc_metrics", "no negative value", ""
        )
    cells, genes = cell_totals(matrix), gene_totals(matrix)
    obs, var = (adata.obs, adata.var) if inplace else (adata.obs[[]].copy(), genes_of.var[[]].copy())

    def add_count(frame: pd.DataFrame, name: str, values: np.ndarray) -> None:
        exact = values.dtype.kind == "i" or values.max(initial=0) >= 2**24  # float32 would round such a total
        frame[name] = values if exact else values.astype(matrix.dtype)
        if log1p:
            frame[f"log1p_{name}"] = np.log1p(values, dtype=matrix.dtype)

    def percent(part: np.ndarray) -> np.ndarray:
        out = np.full(len(part), np.nan, matrix.dtype)
        return np.divide(np.multiply(part, 100, out=part), cells.total, out=out, where=cells.total > 0)

    add_count(obs, f"n_{var_type}_by_{expr_type}", cells.detected)
    add_count(obs, f"total_{expr_type}", cells.total)
    for top, part in zip(tops, parts[len(sets) :], strict=True):
        obs[f"pct_{expr_type}_in_top_{top}_{var_type}"] = percent(part)
    for name, part in zip(sets, parts, strict=False):
        add_count(obs, f"total_{expr_type}_{name}", part)
        obs[f"pct_{expr_type}_{name}"] = percent(part)
    var[f"n_cells_by_{expr_type}"] = genes.detected
    add_count(var, f"mean_{expr_type}", genes.total / adata.n_obs)
    var[f"pct_dropout_by_{expr_type}"] = 100 * (1 - genes.detected / adata.n_obs)
    add_count(var, f"total_{expr_type}", genes.total)
    if not inplace:
        return obs, with_symbols(var, genes_of.var)
    for name, mask in sets.items():
        var[name] = mask
    return None

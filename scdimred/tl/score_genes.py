"""Scoring cells for a set of genes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.genes import find_genes, match_genes
from ..adapter.steps.decorator import step
from ..adapter.values.expression import expression_of
from ..engine.progress import log
from ..errors import InputError
from ..markers.gene_sets import cell_scores, control_genes


def present_genes(var: pd.DataFrame, names: Sequence[str], what: str) -> np.ndarray:
    """Return the positions of the listed genes that the data has. Warn of missing ones, and raise if all are."""
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError(f"{what} is empty. Name at least one gene.")
    found = match_genes(var, names)
    if (found < 0).all():
        find_genes(var, names)
    if absent := [str(name) for name, position in zip(names, found, strict=True) if position < 0]:
        log.warning(f"{what}: {len(absent)} genes are not in the data, and are left out: {', '.join(absent[:20])}.")
    return pd.unique(found[found >= 0])


@step(makes=["obs/{score_name}"])
def score_genes(
    adata: AnnData,
    gene_list: Sequence[str],
    *,
    ctrl_as_ref: bool = True,
    ctrl_size: int = 50,
    gene_pool: Sequence[str] | None = None,
    n_bins: int = 25,
    score_name: str = "score",
    random_state: int | None = 0,
    copy: bool = False,
    use_raw: bool | None = None,
    layer: str | None = None,
) -> AnnData | None:
    """Write each cell's mean over a set of genes, less its mean over controls of like expression, to `obs`.

    After `pp.scale` it reads the values from before, since scaled genes all have one mean.

    Parameters
    ----------
    gene_list
        The genes, by symbol or id. Those that the data lacks are named and left out.
    ctrl_as_ref
        Let the listed genes take part in the draw of controls, and drop them after it.
    ctrl_size, n_bins
        Draw this many controls from each of `n_bins` bins of mean expression that holds a listed gene.
    gene_pool
        The genes to draw controls from. Default: all.
    score_name
        The column of `obs`.
    random_state
        Seed of the draw.
    copy
        Return a copy with the scores.
    use_raw, layer
        The matrix to read. By default the logged values, of raw or else of X; counts only if they are chosen here.
    """
    if n_bins < 2 or ctrl_size < 1:
        raise InputError(f"n_bins={n_bins} must be 2 or more, and ctrl_size={ctrl_size} 1 or more.")
    adata = adata.copy() if copy else adata
    expression = expression_of(adata, "score_genes", layer, use_raw)
    matrix, var = expression.matrix, expression.var
    genes = present_genes(var, gene_list, "gene_list")
    pool = np.arange(len(var))
    if gene_pool is not None:
        pool = pd.unique(np.r_[present_genes(var, gene_pool, "gene_pool"), genes])
    controls = control_genes(
        matrix, genes, pool, size=ctrl_size, n_bins=n_bins, draw_own=ctrl_as_ref, seed=random_state
    )
    adata.obs[score_name] = cell_scores(matrix, genes, controls)
    return adata if copy else None

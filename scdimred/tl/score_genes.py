"""Scoring cells for a set of genes, and for the phases of the cell cycle."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.genes import find_gene_set
from ..adapter.steps.decorator import step
from ..adapter.values.expression import Expression, expression_of
from ..errors import InputError
from ..markers.gene_sets import cell_scores, control_genes


def _scores(
    expression: Expression,
    lists: Mapping[str, Sequence[str]],
    gene_pool: Sequence[str] | None,
    size: int,
    n_bins: int,
    draw_own: bool,
    seed: int | None,
) -> np.ndarray:
    """Return the scores, cells × lists. Each list is under the name of its argument."""
    matrix, var = expression.matrix, expression.var
    gene_sets = [find_gene_set(var, genes, argument) for argument, genes in lists.items()]
    if n_bins < 2 or size < 1:
        raise InputError(f"n_bins={n_bins} must be 2 or more, and ctrl_size={size} 1 or more.")
    pool = np.arange(len(var)) if gene_pool is None else find_gene_set(var, gene_pool, "gene_pool")
    draw = partial(control_genes, matrix, size=size, n_bins=n_bins, draw_own=draw_own, seed=seed)
    controls = [draw(genes, pd.unique(np.r_[pool, genes])) for genes in gene_sets]
    return cell_scores(matrix, gene_sets, controls)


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
    """Score each cell for a set of genes: their mean expression minus that of control genes.

    The controls are drawn from genes of similar expression. Writes `obs[score_name]`. After `pp.scale` it uses the
    values from before scaling.

    Parameters
    ----------
    gene_list
        The genes, by symbol or id. Those that the data lacks are left out, with a warning.
    ctrl_as_ref
        If True, listed genes can be drawn as controls, and are removed afterwards. If False, they are never drawn.
    ctrl_size, n_bins
        Genes are put in `n_bins` bins by mean expression. Each bin that holds a listed gene gives `ctrl_size` controls.
    gene_pool
        The genes to draw controls from. Default: all.
    score_name
        The column of `obs` to write.
    random_state
        Seed of the draw.
    copy
        Return a copy with the scores.
    use_raw, layer
        The matrix to read. Default: the logged values, of raw or else of X. Counts are used only if chosen here.
    """
    adata = adata.copy() if copy else adata
    expression = expression_of(adata, "score_genes", layer, use_raw)
    scores = _scores(expression, {"gene_list": gene_list}, gene_pool, ctrl_size, n_bins, ctrl_as_ref, random_state)
    adata.obs[score_name] = scores[:, 0]
    return adata if copy else None


@step(makes=["obs/S_score", "obs/G2M_score", "obs/phase"])
def score_genes_cell_cycle(
    adata: AnnData,
    *,
    s_genes: Sequence[str],
    g2m_genes: Sequence[str],
    ctrl_as_ref: bool = True,
    gene_pool: Sequence[str] | None = None,
    n_bins: int = 25,
    random_state: int | None = 0,
    copy: bool = False,
    use_raw: bool | None = None,
    layer: str | None = None,
) -> AnnData | None:
    """Score each cell for the S and G2/M phases, and write `S_score`, `G2M_score` and `phase` to `obs`.

    The phase is "G1" if both scores are negative, and otherwise "S" or "G2M", whichever scores higher.

    Parameters
    ----------
    s_genes, g2m_genes
        The genes of each phase, by symbol or id. Those that the data lacks are left out, with a warning.
    ctrl_as_ref, gene_pool, n_bins, random_state
        How controls are drawn, as in `tl.score_genes`. `ctrl_size` is the length of the shorter list.
    copy
        Return a copy with the scores.
    use_raw, layer
        The matrix to read, as in `tl.score_genes`.
    """
    adata, lists = adata.copy() if copy else adata, {"s_genes": s_genes, "g2m_genes": g2m_genes}
    size = min(1 if isinstance(genes, str) else len(genes) for genes in lists.values())
    expression = expression_of(adata, "score_genes_cell_cycle", layer, use_raw)
    s, g2m = _scores(expression, lists, gene_pool, size, n_bins, ctrl_as_ref, random_state).T
    phases = np.select([(s < 0) & (g2m < 0), g2m > s], [0, 1], 2)
    adata.obs["S_score"], adata.obs["G2M_score"] = s, g2m
    adata.obs["phase"] = pd.Categorical.from_codes(phases, ["G1", "G2M", "S"]).remove_unused_categories()
    return adata if copy else None

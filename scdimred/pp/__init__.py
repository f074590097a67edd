"""Preprocessing, with scanpy's names."""

from functools import partial
from typing import TYPE_CHECKING

from ..errors import not_offered
from .cell_quality import call_cells, filter_damaged
from .doublets import doublets, scrublet
from .drop_correlated import drop_correlated
from .filters import filter_cells, filter_genes, subset, variance_threshold
from .harmony_integrate import harmony_integrate
from .neighbors import neighbors
from .normalizations import clr, normalize_pearson_residuals, tfidf
from .pca import pca
from .quality import calculate_qc_metrics
from .regress_out import regress_out
from .restore_counts import restore_counts
from .transforms import log1p, normalize_total, scale
from .variable_genes import highly_variable_genes

__all__ = [
    "calculate_qc_metrics",
    "call_cells",
    "clr",
    "doublets",
    "drop_correlated",
    "filter_cells",
    "filter_damaged",
    "filter_genes",
    "harmony_integrate",
    "highly_variable_genes",
    "log1p",
    "neighbors",
    "normalize_pearson_residuals",
    "normalize_total",
    "pca",
    "regress_out",
    "restore_counts",
    "scale",
    "scrublet",
    "subset",
    "tfidf",
    "variance_threshold",
]

if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = partial(not_offered, __name__)

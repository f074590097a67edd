"""Plots in scanpy's style, on matplotlib, for any number of cells."""

from functools import partial
from typing import TYPE_CHECKING

from ..errors import not_offered
from .charts import comparison, confusion, selection_curve, variance_ratio
from .dots import dotplot
from .embeddings import embedding, pca, umap
from .groups import barcode_ranks, composition
from .trees import cluster_tree

__all__ = [
    "barcode_ranks",
    "cluster_tree",
    "comparison",
    "composition",
    "confusion",
    "dotplot",
    "embedding",
    "pca",
    "selection_curve",
    "umap",
    "variance_ratio",
]

if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = partial(not_offered, __name__)

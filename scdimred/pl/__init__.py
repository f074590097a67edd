"""Plots in scanpy's style, on matplotlib, for any number of cells."""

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

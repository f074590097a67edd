"""Tools, with scanpy's names."""

from ..pp.pca import pca
from .kmeans import kmeans
from .leiden import leiden
from .name_clusters import name_clusters
from .rank_genes_groups import rank_genes_groups
from .score_genes import score_genes
from .umap import umap

__all__ = [
    "kmeans",
    "leiden",
    "name_clusters",
    "pca",
    "rank_genes_groups",
    "score_genes",
    "umap",
]

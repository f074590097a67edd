"""Tools, with scanpy's names."""

from functools import partial
from typing import TYPE_CHECKING

from ..errors import not_offered
from ..pp.pca import pca
from .compare import compare
from .conditions import differential_abundance, differential_expression
from .cross_validate import cross_validate
from .cut_clusters import cut_clusters
from .ingest import ingest
from .kmeans import kmeans
from .leiden import leiden
from .name_clusters import name_clusters
from .rank_features import rank_features
from .rank_genes_groups import rank_genes_groups
from .score_genes import score_genes, score_genes_cell_cycle
from .select_features import select_features
from .umap import umap

__all__ = [
    "compare",
    "cross_validate",
    "cut_clusters",
    "differential_abundance",
    "differential_expression",
    "ingest",
    "kmeans",
    "leiden",
    "name_clusters",
    "pca",
    "rank_features",
    "rank_genes_groups",
    "score_genes",
    "score_genes_cell_cycle",
    "select_features",
    "umap",
]

if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = partial(not_offered, __name__)

"""Scores of predicted labels against true ones."""

from .agreement import adjusted_rand_index, clustering_scores, normalized_mutual_info, pair_confusion, rand_index

__all__ = [
    "adjusted_rand_index",
    "clustering_scores",
    "normalized_mutual_info",
    "pair_confusion",
    "rand_index",
]

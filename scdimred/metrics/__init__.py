"""Scores of predicted labels against true ones."""

from .agreement import adjusted_rand_index, clustering_scores, normalized_mutual_info, pair_confusion, rand_index
from .classification import classification_report, confusion_matrix
from .mixing import batch_mixing
from .roc import roc_auc

__all__ = [
    "adjusted_rand_index",
    "batch_mixing",
    "classification_report",
    "clustering_scores",
    "confusion_matrix",
    "normalized_mutual_info",
    "pair_confusion",
    "rand_index",
    "roc_auc",
]

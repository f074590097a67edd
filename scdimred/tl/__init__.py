"""Tools, with scanpy's names."""

from ..pp.pca import pca
from .kmeans import kmeans
from .leiden import leiden

__all__ = [
    "kmeans",
    "leiden",
    "pca",
]

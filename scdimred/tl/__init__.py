"""Tools, with scanpy's names."""

from ..pp.pca import pca

__all__ = [
    "pca",
]

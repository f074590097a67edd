"""Summaries of an AnnData, with scanpy's names."""

from .aggregate import aggregate

__all__ = [
    "aggregate",
]

"""Summaries of an AnnData, with scanpy's names."""

from .aggregate import aggregate
from .reference import reference

__all__ = [
    "aggregate",
    "reference",
]

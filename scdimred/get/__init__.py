"""Summaries of an AnnData, with scanpy's names."""

from functools import partial
from typing import TYPE_CHECKING

from ..errors import not_offered
from .aggregate import aggregate
from .reference import reference

__all__ = [
    "aggregate",
    "reference",
]

if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = partial(not_offered, __name__)

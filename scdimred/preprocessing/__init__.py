"""Transforms of a Matrix and the objects that fit them. Importing this registers every transform for stored results."""

from . import normalization, regression, scaling

__all__ = ["normalization", "regression", "scaling"]
